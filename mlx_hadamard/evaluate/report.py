"""Everything that a report says about a model and its original."""

import warnings
from dataclasses import dataclass

from ..checkpoint.building import parameter_count
from ..checkpoint.files import display_name, language_bytes
from ..checkpoint.loading import PathLike
from ..engine.generation import Generator, Sampling
from ..models.settings import context_limit
from ..progress import Progress
from ..text.chat import template_problem
from ..text.datasets import WIKITEXT2
from .perplexity import open_pair, read_windows
from .probes import LayerProbe, probe
from .scoring import Score, score

_QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a string.")
_OPENINGS = ("The sky is blue because", "def reverse(text):")
_SAMPLE_TOKENS = 64
_PROBED_TOKENS = 512


@dataclass(frozen=True)
class Side:
    name: str
    bytes: int
    samples: list[str]


@dataclass(frozen=True)
class Report:
    model: Side
    reference: Side
    parameters: int
    text: str
    score: Score
    layers: list[LayerProbe]
    prompts: list[str]


def make_report(
    model: PathLike,
    prompts: list[str] | None,
    progress: Progress,
    *,
    reference: PathLike,
    text: PathLike | None,
    dataset: str | None,
    context: int | None,
    windows: int | None,
    bos: bool,
    trust_remote_code: bool,
) -> Report:
    checkpoints, tokenizer = open_pair(model, reference, trust_remote_code)
    rows = read_windows(
        checkpoints,
        tokenizer,
        text=text,
        dataset=dataset,
        context=context,
        windows=windows,
        bos=bos,
    )
    if problem := template_problem(tokenizer):
        warnings.warn(f"The samples are made without the chat template. ({problem})", stacklevel=1)
    chats = tokenizer.has_chat_template and not problem
    prompts = prompts or list(_QUESTIONS if chats else _OPENINGS)
    progress("Probing layers", 0, 1)
    layers = probe(checkpoints[0], checkpoints[1], rows[0, :_PROBED_TOKENS])
    progress("Probing layers", 1, 1)

    models = [checkpoint.model() for checkpoint in checkpoints]
    sides: list[Side] = []
    for name, checkpoint, loaded in zip((model, reference), checkpoints, models, strict=True):
        progress("Sampling", len(sides), 2)
        limit = context_limit(checkpoint.config)
        writer = Generator(loaded, tokenizer, limit, Sampling(_SAMPLE_TOKENS))
        encoded = [
            writer.encode([{"role": "user", "content": prompt}], chats) for prompt in prompts
        ]
        samples = [writer.complete(prompt, chat=chats).text for prompt in encoded]
        sides.append(Side(display_name(name), language_bytes(checkpoint.folder), samples))
    progress("Sampling", 2, 2)
    return Report(
        model=sides[0],
        reference=sides[1],
        parameters=parameter_count(checkpoints[1].plain_model()),
        text=(dataset or WIKITEXT2) if text is None else display_name(text),
        score=score(models[0], rows, models[1], progress),
        layers=layers,
        prompts=prompts,
    )
