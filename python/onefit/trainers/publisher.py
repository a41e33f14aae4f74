"""A trainer's model card, and what it uploads to the Hub."""

from collections.abc import Iterable
from pathlib import Path

from onefit.config.options import report_unneeded
from onefit.config.training import TrainingConfig
from onefit.console import log
from onefit.errors import OnefitError, blame
from onefit.files import replace_text
from onefit.models.card import MARK, ModelCard
from onefit.models.hub_upload import HubUploader
from onefit.models.model import Model
from onefit.models.peft import PeftModel

_CARD_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("optim", "seed"),
)


def make_card(
    trainer_name: str,
    args: TrainingConfig,
    model: Model,
    step: int,
    /,
    model_name: str | None = None,
    dataset_name: str | None = None,
    tags: str | Iterable[str] | None = None,
    **others: object,
) -> ModelCard:
    report_unneeded(others)
    training = {"trainer": trainer_name, "steps": step} | {name: getattr(args, name) for name in _CARD_SETTINGS}
    tags = ["generated_from_trainer", *([tags] if isinstance(tags, str) else tags or ())]
    is_adapter = isinstance(model, PeftModel)
    return ModelCard(model.name_or_path, is_adapter, model_name, dataset_name, tags, training, model.is_classifier)


class Publisher:
    """Each call is given the trainer's `args`, since a script may replace them."""

    def __init__(self, repo_id: str | None) -> None:
        self.repo_id = repo_id  # With its owner, once the repository has been reached.
        self._uploader: HubUploader | None = None

    def open(self, args: TrainingConfig, token: str | None = None, revision: str | None = None) -> HubUploader:
        uploader = HubUploader(
            args.hub_model_id or args.output_folder.absolute().name,
            token=token or args.hub_token,
            private=args.hub_private_repo,
            revision=revision or args.hub_revision,
        )
        self.repo_id = uploader.repo_id
        return uploader

    def begin_training(self, args: TrainingConfig) -> None:
        """A repository that cannot be reached is found out before the first step."""
        if args.push_to_hub and self._uploader is None:
            self._uploader = self.open(args)

    def push_model(self, args: TrainingConfig, folder: Path, files: list[str]) -> None:
        if args.push_to_hub:
            (self._uploader or self.open(args)).push(folder, files, "Model save")

    def push_checkpoint(self, args: TrainingConfig, step: int, files: list[str]) -> None:
        """The network must not end a run."""
        if self._uploader is None or args.hub_strategy != "every_save":
            return
        try:
            self._uploader.push(args.output_folder / f"checkpoint-{step}", files, f"Training in progress, step {step}")
        except OnefitError as error:
            log.warning("%s", error)

    def write_card(self, args: TrainingConfig, card: ModelCard) -> None:
        path = args.output_folder / "README.md"
        with blame(f"Cannot write {path}", OSError):
            if path.exists() and MARK.encode() not in path.read_bytes():
                raise OnefitError("it is there, and is not a card of onefit's. Move it away.")
        replace_text(path, card.render(self.repo_id or args.output_folder.absolute().name))
