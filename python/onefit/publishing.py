"""Uploads to the Hugging Face hub."""

from pathlib import Path
from typing import Any

from onefit.callbacks import TrainerState
from onefit.console import log
from onefit.errors import OnefitError, blame
from onefit.training_config import TrainingConfig

# The model and its tokenizer. Reports, rollouts and metrics may quote the data, and stay here.
_SENT = ["*.safetensors", "*.json", "*.jinja", "merges.txt", "tokenizer.model", "README.md"]
_KEPT = ["*/*", ".*", "optimizer.*", "rollouts.json", "trainer_state.json"]


class Publisher:
    """The repository that a config names. As a callback it sends the model of each checkpoint."""

    def __init__(self, args: TrainingConfig, token: str | None = None) -> None:
        """Creates it if it is not there, so that a missing token shows before any training."""
        from huggingface_hub import HfApi

        self._args = args
        self._hub = HfApi(token=token or args.hub_token)
        name = args.hub_model_id or args.output_folder.absolute().name
        with blame(f"Cannot create {name} on the hub; run `hf auth login`, or set hub_token", Exception):
            self._name = self._hub.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id

    def push(self, folder: Path, message: str, revision: str | None = None) -> str:
        with blame(f"Cannot upload {folder} to {self._name}", Exception):
            commit = self._hub.upload_folder(
                repo_id=self._name,
                folder_path=folder,
                commit_message=message,
                revision=revision or self._args.hub_revision,
                allow_patterns=_SENT,
                ignore_patterns=_KEPT,
            )
        return str(commit.commit_url)

    def on_save(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        """The network must not end a run."""
        if self._args.hub_strategy == "every_save":
            step = state.global_step
            try:
                self.push(self._args.output_folder / f"checkpoint-{step}", f"Training in progress, step {step}")
            except OnefitError as error:
                log.warning("%s", error)
