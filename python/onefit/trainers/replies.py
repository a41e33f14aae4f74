"""Sampled tokens as the messages that reward functions get."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from onefit.data.chat import Message, Template, is_conversation
from onefit.data.prompts import Prompts, Sample
from onefit.data.turn_layout import USER
from onefit.inference.output_parser import OutputFormat
from onefit.inference.response_template import ReplyFormat
from onefit.models.tokenizer import special_tokens


class ReplyReader:
    """For one chat template."""

    def __init__(self, template: Template) -> None:
        self._tokenizer = template.tokenizer
        self.specials = special_tokens(self._tokenizer)
        self.form = ReplyFormat.find(template.source, self._tokenizer.response_template)
        self._without_tools = functools.lru_cache(16)(lambda prompt: self.output_format(prompt, {}))

    def output_format(self, prompt: str, tools: Mapping[str, Any]) -> OutputFormat:
        return OutputFormat(self.form, self.specials, prompt=prompt, tools=tools)

    def read(self, tokens: Sequence[int], output_format: OutputFormat) -> Message:
        shown = [token for token in tokens if token not in self.specials or token in output_format.markers]
        return output_format.parse(self._tokenizer.backend_tokenizer.decode(shown, skip_special_tokens=False))

    def with_reasoning_apart(self, samples: Sequence[Sample], prompts: Prompts) -> Sequence[Sample]:
        """For rollouts with no tools. As in TRL, tags that are text stay in the content, unless the tokenizer has a
        response template. Tags that are special tokens would vanish, and leave reasoning and answer as one text."""
        if not (self.form.own or (self.form.tags and self.form.tags.close in self.specials.values())):
            return samples

        def parsed(sample: Sample) -> Sample:
            prompt = prompts.writer.render(sample.row, [USER], check=False, add_generation_prompt=True)
            return sample._replace(completion=[self.read(sample.ids, self._without_tools(prompt))])

        return [parsed(each) if is_conversation(each.prompt) else each for each in samples]
