"""The options of a server."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from onefit.config.chat_template import read_chat_template
from onefit.config.options import Options, unsupported
from onefit.errors import OnefitError, blame

_JsonCalls = Literal["granite", "granite4", "hermes", "llama3_json", "llama4_json", "mistral"]
_ToolCallParser = Literal[_JsonCalls, "gemma4", "lfm2", "olmo3", "qwen3_coder", "qwen3_xml"]


@dataclass(init=False)
class ServerConfig(Options):
    host: str = "127.0.0.1"
    port: int = 8000  # Zero takes a free one.
    api_key: list[str] | str | None = None  # Default: the variable VLLM_API_KEY.
    served_model_name: list[str] | str | None = None
    chat_template: str | None = None  # A Jinja file, or its text. Default: the LLM's.
    # The chat template shows the model's formats. These count where it does not.
    reasoning_parser: Literal["qwen3", "deepseek_r1", "gemma4", "granite", "mistral", "olmo3"] | None = None
    tool_call_parser: _ToolCallParser | None = None
    lora_modules: list[str] | dict[str, str] | None = None  # Each as NAME=FOLDER.
    allow_runtime_lora_updating: bool = False
    max_queued_requests: int = 1024  # Beyond those that can run at once.
    max_request_bytes: int = 4 * 2**20
    client_timeout: float = 60  # Seconds for which a client may take to send a request, or stop reading.
    shutdown_timeout: float = 60
    time_slice: float = 0.5  # Seconds after each training step.

    UNNEEDED = frozenset(
        # Calls are read whenever a request has tools.
        {"enable_auto_tool_choice", "disable_uvicorn_access_log"}
        | {"api_server_count", "enable_prompt_tokens_details", "enable_tokenizer_info_endpoint", "uvicorn_log_level"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        "response_role": "assistant",
        **dict.fromkeys(("allowed_origins", "middleware", "root_path", "ssl_certfile", "ssl_keyfile", "uds")),
    }

    def check(self) -> None:
        for name in ("max_queued_requests", "max_request_bytes", "shutdown_timeout", "time_slice"):
            least = int(name == "max_request_bytes")
            if not least <= getattr(self, name) < 2**40:
                raise unsupported(name, getattr(self, name), f"Give a finite number, at least {least}.")
        if not 0 < self.client_timeout < 2**40:
            raise unsupported("client_timeout", self.client_timeout, "Give a finite number of seconds, above 0.")
        if not all([self.host, *self.api_keys()]):
            raise OnefitError("host and api_key cannot be empty.")
        self.template()

    def api_keys(self) -> list[str]:
        return _listed(os.environ.get("VLLM_API_KEY") if self.api_key is None else self.api_key)

    def model_names(self) -> list[str]:
        return _listed(self.served_model_name)

    def template(self) -> str | None:
        return read_chat_template(self.chat_template or None)

    def adapters(self) -> list[tuple[str, str]]:
        """Names and paths."""
        if isinstance(self.lora_modules, dict):
            return list(self.lora_modules.items())
        return [_read_module(each) for each in self.lora_modules or []]


def _listed(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _read_module(text: str) -> tuple[str, str]:
    with blame(f'lora_modules: {text} must be NAME=FOLDER, or JSON with "name" and "path"', ValueError, KeyError):
        if text.startswith("{"):
            return str(json.loads(text)["name"]), str(json.loads(text)["path"])
        name, path = text.split("=", 1)
    return name, path
