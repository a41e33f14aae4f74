"""Several data sets joined into one, as the `datasets` of a TRL config file describe them."""

from dataclasses import dataclass, field, fields
from typing import Any

from onefit.config.options import unknown
from onefit.errors import OnefitError, blame


@dataclass
class DatasetConfig:
    """The arguments of `datasets.load_dataset`, and what to keep of its result."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None  # Its share of the mixture, relative to those of the others.


@dataclass
class DatasetMixtureConfig:
    datasets: list[DatasetConfig] = field(default_factory=list)
    streaming: bool = False
    test_split_size: float | None = None

    def __post_init__(self) -> None:
        self.datasets = [_read_part(part) if isinstance(part, dict) else part for part in self.datasets]


def _read_part(options: dict[str, Any]) -> DatasetConfig:
    known = [each.name for each in fields(DatasetConfig)]
    for name in options.keys() - known:
        raise unknown("An entry of datasets", name, known)
    if "path" not in options:
        raise OnefitError(f"The entry {options} of datasets has no path.")
    return DatasetConfig(**options)


def get_dataset(mixture_config: DatasetMixtureConfig) -> Any:
    """A `datasets.DatasetDict` with the split "train" and, given `test_split_size`, "test"."""
    import datasets

    if not mixture_config.datasets:
        raise OnefitError("The mixture has no datasets. List them under `datasets:` in the config file.")
    fractions = [part.fraction for part in mixture_config.datasets if part.fraction is not None]
    if fractions and (len(fractions) < len(mixture_config.datasets) or min(fractions) < 0 or not any(fractions)):
        raise OnefitError("Give a fraction for all of the datasets or for none: none below 0, and some above.")
    if mixture_config.streaming and (fractions or mixture_config.test_split_size is not None):
        raise OnefitError("A stream has no length, so streaming=True does not go with fraction or test_split_size.")

    parts = [_load(part, mixture_config.streaming) for part in mixture_config.datasets]
    if fractions:
        # The largest mixture in which no row comes twice.
        shares = [(part, fraction / sum(fractions)) for part, fraction in zip(parts, fractions, strict=True)]
        rows = min(len(part) / share for part, share in shares if share)
        parts = [part.select(range(round(rows * share))) for part, share in shares]
    with blame("Cannot join the datasets", ValueError):
        mixture = datasets.concatenate_datasets(parts)
    if mixture_config.streaming:
        return datasets.IterableDatasetDict(train=mixture)
    if mixture_config.test_split_size is None:
        return datasets.DatasetDict(train=mixture)
    # With a fixed seed, since a resumed run must not train on what was held out.
    return mixture.train_test_split(test_size=mixture_config.test_split_size, seed=0)


def _load(part: DatasetConfig, streaming: bool) -> Any:
    import datasets

    # Loaders raise errors of many unrelated classes.
    with blame(f"Cannot load the data set {part.path}", Exception):
        data = datasets.load_dataset(
            part.path, part.name, part.data_dir, part.data_files, split=part.split, streaming=streaming
        )
        return data if part.columns is None else data.select_columns(part.columns)
