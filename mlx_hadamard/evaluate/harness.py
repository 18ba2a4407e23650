"""The classes through which lm-eval runs a model on this package's kernels. They need lm-eval."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from .. import kernels
from ..checkpoint.loading import Checkpoint
from ..engine.generation import Generator, Sampling
from ..errors import InputError, first_line, some
from ..models.settings import context_limit
from ..progress import Progress
from ..text.chat import render
from .perplexity import DEFAULT_CONTEXT
from .scoring import check_finite, logits_in_slices

Pair = tuple[list[int], list[int]]  # a context, and the tokens to score after it
_SAMPLING = ("top_p", "top_k", "min_p")


class _Stopped(Exception):
    """The text has reached one of a task's stops."""


class Tasks(TaskManager):
    """Indexing lm-eval's own tasks takes seconds, so that is left out if all `names` are files."""

    def __init__(self, names: list[str]) -> None:
        built_in = {name for name in names if not Path(name).is_file()}
        super().__init__(include_defaults=bool(built_in))
        if unknown := built_in - set(self.all_tasks):
            raise InputError(f"{some(unknown)} is neither a task of lm-eval nor a YAML file.")

    def load(self, task_list: list[str]) -> Any:
        try:
            loaded = super().load(task_list)
        except Exception as error:  # from YAML, the hub's client or the datasets library
            raise InputError(f"Cannot load {some(task_list)}: {first_line(error)}") from None
        if unsafe := [name for name, task in loaded["tasks"].items() if task.config.unsafe_code]:
            raise InputError(f"{some(unsafe)} would run code that the model writes, so is refused.")
        return loaded


class HarnessModel(TemplateLM):
    """It cuts and scores text as lm-eval's own model for transformers does."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        super().__init__()
        self.tokenizer, self._progress = checkpoint.tokenizer(), progress
        self.max_length = context_limit(checkpoint.config) or DEFAULT_CONTEXT
        self._model = checkpoint.model()
        self._writer = Generator(self._model, self.tokenizer, self.max_length, Sampling())
        self._questions: set[str] = set()  # the prompts that end where a chat's answer begins

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return "mlx-hadamard"  # it only names a cache, which is not used

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        settings = {
            "add_generation_prompt" if add_generation_prompt else "continue_final_message": True
        }
        text = render(chat_history, self.tokenizer, **settings).text
        if add_generation_prompt:
            self._questions.add(text)
        return text

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written BOS already
            add_special_tokens = not string.startswith(
                self.tokenizer.decode([self.prefix_token_id])
            )
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _inputs(self, pair: Pair) -> list[int]:
        context, answer = pair
        if not 0 < len(answer) <= self.max_length:
            raise InputError(
                f"A task has an answer of {len(answer)} tokens, and this model can score one of 1 "
                f"to {self.max_length}."
            )
        return [*(context or [self.prefix_token_id]), *answer][-self.max_length - 1 : -1]

    def _scored(self, inputs: list[int], answers: list[list[int]]) -> list[tuple[float, bool]]:
        """Each answer's log-probability, and whether it is the likeliest. They end the inputs."""
        totals, greedy, start = np.zeros(len(answers)), np.ones(len(answers), bool), 0
        for logits in logits_in_slices(self._model, np.array(inputs, np.int32)):
            for index, answer in enumerate(answers):
                skipped = len(inputs) - len(answer) - start  # rows of this slice before the answer
                if skipped < len(logits):
                    rows = logits[max(skipped, 0) :]
                    targets = mx.array(answer[max(-skipped, 0) :][: len(rows)])
                    totals[index] -= float(kernels.cross_entropy(rows, targets).sum())
                    greedy[index] &= bool((rows.argmax(axis=-1) == targets).all())
            start += len(logits)
        check_finite(totals.sum())
        return list(zip(totals.tolist(), greedy.tolist(), strict=True))

    def _score_all(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """Answers of one token to the same question, such as A to D, share a pass."""
        results: list[tuple[float, bool]] = []
        for inputs, same in itertools.groupby(pairs, self._inputs):
            self._progress("Scoring answers", len(results), len(pairs))
            results += self._scored(inputs, [answer for _, answer in same])
        self._progress("Scoring answers", len(pairs), len(pairs))
        return results

    def loglikelihood(self, requests: Any, disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        return self._score_all([(context, answer) for _, context, answer in requests])

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = True) -> list[float]:
        def windows(text: str) -> list[Pair]:
            tokens, first = self.tok_encode(text), self.prefix_token_id
            found = get_rolling_token_windows(tokens, first, self.max_length, context_len=1)
            return list(map(make_disjoint_window, found))

        by_text = [windows(request.args[0]) for request in requests]
        scores = iter(self._score_all([pair for pairs in by_text for pair in pairs]))
        return [sum(next(scores)[0] for _ in pairs) for pairs in by_text]

    def _answer(self, prompt: str, asked: dict[str, Any], seed: int) -> str:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        stops = [stop for stop in settings.pop("until") if stop]
        most, temp = settings.pop("max_gen_toks"), settings.pop("temperature", 0.0)
        if unknown := {key for key in settings if key not in (*_SAMPLING, "do_sample")}:
            raise InputError(f"A task asks for {some(unknown)}, which this package cannot do.")
        if most >= self.max_length:
            raise InputError(f"A task asks for {most} tokens, which fills the model's limit.")
        filters = {key: settings[key] for key in _SAMPLING if key in settings and temp}
        self._writer.sampling = Sampling(most, temp, seed=seed, **filters)
        text = ""

        def watch(piece: str) -> None:
            nonlocal text
            text += piece
            if any(stop in text for stop in stops):
                raise _Stopped

        with contextlib.suppress(_Stopped):
            tokens = self.tok_encode(prompt) or [self.prefix_token_id]
            self._writer.complete(
                tokens[most - self.max_length :], watch, prompt in self._questions
            )
        return postprocess_generated_text(text, stops, None)

    def generate_until(self, requests: Any, disable_tqdm: bool = True) -> list[str]:
        answers: list[str] = []
        for number, request in enumerate(requests):
            self._progress("Writing answers", number, len(requests))
            answers.append(self._answer(request.args[0], request.args[1], seed=number))
        self._progress("Writing answers", len(requests), len(requests))
        return answers
