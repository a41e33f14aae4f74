"""An OpenAI-compatible server. `onefit.server.server` has the `Server`, whose libraries take a while to import."""
