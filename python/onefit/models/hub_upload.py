"""Uploads to the Hugging Face hub."""

import glob
from pathlib import Path

from onefit.console import log
from onefit.errors import OnefitError, blame
from onefit.models.card import MARK, ModelCard
from onefit.models.tokenizer import Tokenizer, has_tokens_of

# A save has one file of weights. Beside it, vLLM would go by an earlier model's index.
_SHARDS = ["model.safetensors.index.json", "model-*-of-*.safetensors"]


def require_private(name: str, repo_type: str, token: str | None = None) -> None:
    """The hub makes a repository private only when it creates it."""
    from huggingface_hub import HfApi

    hub = HfApi(token=token)
    unknown = f"Cannot check that the {repo_type} {name} is private; run `hf auth login`, or try again later"
    with blame(unknown, Exception):
        name = name if "/" in name else hub.get_full_repo_name(name)
        public = hub.repo_exists(name, repo_type=repo_type) and not hub.repo_info(name, repo_type=repo_type).private
    if public:
        raise OnefitError(
            f"hub_private_repo=True, but the {repo_type} {name} exists and is public. "
            "Make it private in its settings, or name another."
        )


class HubUploader:
    """One repository, and one branch of it."""

    def __init__(self, name: str, *, token: str | None, private: bool | None, revision: str | None) -> None:
        """Creates it if it is not there, so that a missing token shows before any training."""
        from huggingface_hub import HfApi

        self._hub = HfApi(token=token)
        self._revision = revision
        with blame(f"Cannot create {name} on the hub; run `hf auth login`, or set hub_token", Exception):
            self.repo_id = self._hub.create_repo(name, private=private, exist_ok=True).repo_id
        if private:
            require_private(self.repo_id, "model", token)

    def has(self, file: str) -> bool:
        with blame(f"Cannot read {self.repo_id}", Exception):
            return self._hub.file_exists(self.repo_id, file, revision=self._revision)

    def has_tokenizer_for(self, own: "Tokenizer | None") -> bool:
        """Whether the repository has one with all the tokens of `own`, and so not that of some earlier model."""
        from tokenizers import Tokenizer as FastTokenizer

        if own is None or not self.has("tokenizer.json"):
            return False
        with blame(f"Cannot read the tokenizer of {self.repo_id}", Exception):
            file = self._hub.hf_hub_download(self.repo_id, "tokenizer.json", revision=self._revision)
            return has_tokens_of(FastTokenizer.from_file(str(file)).get_vocab(), own)

    def push(self, folder: Path, files: list[str], message: str) -> str:
        """Only these `files` leave: whatever else the folder holds may be data or secrets."""
        with blame(f"Cannot upload {folder} to {self.repo_id}", Exception):
            commit = self._hub.upload_folder(
                repo_id=self.repo_id,
                folder_path=folder,
                commit_message=message,
                revision=self._revision,
                allow_patterns=[glob.escape(name) for name in files],
                delete_patterns=_SHARDS if "model.safetensors" in files else None,
            )
        return str(commit.commit_url)

    def push_card(self, card: ModelCard) -> None:
        """A card that someone else wrote stays."""
        with blame(f"Cannot upload the model card to {self.repo_id}", Exception):
            if self.has("README.md"):
                present = self._hub.hf_hub_download(self.repo_id, "README.md", revision=self._revision)
                if MARK.encode() not in Path(present).read_bytes():
                    log.info("%s has a model card of its own, which stays.", self.repo_id)
                    return
            self._hub.upload_file(
                path_or_fileobj=card.render(self.repo_id).encode(),
                path_in_repo="README.md",
                repo_id=self.repo_id,
                revision=self._revision,
                commit_message="Model card",
            )
