"""Images on their way to the vision tower: from rows and requests, through the model's processor, to the engine."""
