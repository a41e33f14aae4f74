"""The model card: a README.md with the hub's metadata, and how to load the model."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# Only a README.md with this line is ever replaced.
MARK = "<!-- Written by onefit, which replaces it at the next push unless this line is removed. -->"


@dataclass(frozen=True)
class ModelCard:
    """It names the base and the data only if they are on the hub, since a path is nobody else's business."""

    base: str
    is_adapter: bool
    model_name: str | None = None
    dataset_name: str | None = None
    tags: Iterable[str] = ()
    training: Mapping[str, object] = field(default_factory=dict)
    is_classifier: bool = False

    def render(self, repo_id: str) -> str:
        import yaml

        base, dataset = _on_the_hub(self.base), _on_the_hub(self.dataset_name)
        metadata = {
            "library_name": "peft" if self.is_adapter else "transformers",
            "pipeline_tag": "text-classification" if self.is_classifier else "text-generation",
            "base_model": base,
            "datasets": dataset and [dataset],
            "tags": list(dict.fromkeys(["onefit", *self.tags])),
        }
        library, loader = ("peft", "AutoPeftModel") if self.is_adapter else ("transformers", "AutoModel")
        loader += "ForSequenceClassification" if self.is_classifier else "ForCausalLM"
        summary = (
            "A LoRA adapter" if self.is_adapter else "A reward model" if self.is_classifier else "A language model"
        )
        if base:
            summary += f", made from [{base}](https://huggingface.co/{base})"
        if dataset:
            summary += f", trained on [{dataset}](https://huggingface.co/datasets/{dataset})"
        blocks = [
            f"---\n{yaml.safe_dump({name: value for name, value in metadata.items() if value})}---\n{MARK}",
            f"# {_as_text(self.model_name or repo_id.rpartition('/')[2])}",
            f"{summary}.",
            f"```python\nfrom {library} import {loader}\n\nmodel = {loader}.from_pretrained({repo_id!r})\n```",
        ]
        if self.training:
            rows = "".join(f"\n| {_as_text(name)} | {_as_text(value)} |" for name, value in self.training.items())
            blocks += ["## Training", f"| setting | value |\n|---|---|{rows}"]
        return "\n\n".join(blocks) + "\n"


def _on_the_hub(name: str | None) -> str | None:
    is_repo_id = name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not os.path.exists(name)
    return name if is_repo_id else None


def _as_text(value: object) -> str:
    """On one line, with nothing that Markdown would read as mark-up."""
    return re.sub(r"([\\`*\[\]<>|&#]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))
