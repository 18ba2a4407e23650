"""All that `--rotation fused` may do to an architecture."""

from dataclasses import dataclass

from ...checkpoint.huggingface.ties import FLAG
from ...errors import first_line
from ...model_file.corrections.table import corrected
from ...models.settings import Config, text_config
from ..source.trace import Trace
from .folds import Fold
from .probe import Probe, exactly
from .proving import proven_folds
from .stream import Stream, Unrotatable, proven_stream


@dataclass(frozen=True)
class Wiring:
    folds: tuple[Fold, ...]
    stream: Stream | None
    obstacle: str = ""  # to rotating the stream, if there is none


def infer_wiring(config: Config, layout: Trace) -> Wiring:
    with exactly():
        try:
            probe = Probe(config)
            folds = tuple(proven_folds(probe, text_config(config), layout.stage_of))
            return Wiring(folds, proven_stream(probe))
        except Unrotatable as obstacle:
            return Wiring(folds, None, str(obstacle))
        except (ValueError, TypeError, RuntimeError) as error:  # as where only a GPU can run it
            return Wiring((), None, f"no trial of it would run ({first_line(error)})")


def untied(config: Config) -> Config:
    inner = {"text_config": untied(config["text_config"])} if "text_config" in config else {}
    return config | inner | {FLAG: False}


def own_head(config: Config) -> str | None:
    """The head that stock mlx-lm builds once `config` is untied, if nothing else then changes."""
    if FLAG in corrected(untied(config)).keys:
        return None
    with exactly():
        before, after = Probe(config), Probe(untied(config))
        added = after.parts.keys() - before.parts.keys()
        return added.pop() if len(added) == 1 and after.computes_like(before) else None
