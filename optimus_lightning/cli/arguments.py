"""Rewrites and checks a command's input. Rewriting it again, as the other ranks do, changes nothing."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, InstantiationException
from omegaconf import DictConfig, OmegaConf

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.saved import SavedPlan

_FINE_TUNING = ("model.name", "data.path")
_PATHS = ("model.name", "data.path", "data.val_path", "data.media_root", "model.adapter")
_LISTS = ("data.path", "data.val_path")
_RESUMING = ("hydra.run.dir", "ckpt_path")
# The keys whose values a checkpoint puts back, or with which it would not load, and the exceptions.
_FIXED = re.compile(r"seed|experiment|data|model(\..*)?")
_FREE = {
    f"model.{key}" for key in ("name", "gradient_checkpointing", "attn_implementation", "val_answers", "answer_tokens")
}
_LATEST, _TRAINED = Path(".hydra", "overrides.yaml"), Path(".hydra", "trained.yaml")
_PLAIN = re.compile(r"[A-Za-z0-9_./-]*[A-Za-z][./-][A-Za-z0-9_./-]*|null")
_ESCAPED = re.compile(r"\$\{literal:'[^']*'\}")

# Hydra resolves a string each time that it copies a config, so no escape survives. It leaves a Path alone.
OmegaConf.register_new_resolver("literal", lambda text: Path(unquote(text)), replace=True)


def _two_stages(devices: Any, nodes: Any, tp: Any, dp: Any) -> int | None:
    """The default recipe's ``pp``. It is left open where 2 might contradict the other settings."""
    counted = all(isinstance(count, int) and count > 0 for count in (devices, nodes, tp))
    return 2 if counted and dp is None and devices * nodes % (2 * tp) == 0 else None


OmegaConf.register_new_resolver("two_stages", _two_stages, replace=True)


def rewritten(arguments: Sequence[str]) -> list[str]:
    """Expand ``resume=`` and ``plan=``, choose the fine-tuning recipe for a user's own files, and protect paths."""
    sweeps = bool({"-m", "--multirun"} & set(arguments))
    found = [_protected(argument, sweeps) for argument in _resumed(_planned(_with_columns(list(arguments))))]
    keys = [argument.partition("=")[0] for argument in found]
    groups = {argument for key, argument in zip(keys, found, strict=True) if key in ("model", "data", "experiment")}
    first = next((index for index, key in enumerate(keys) if key in _FINE_TUNING), None)
    own_config = {"-cn", "--config-name", "-cp", "--config-path"} & set(keys)
    if first is not None and groups <= {"model=finetune", "data=chat"} and not own_config:
        found.insert(first, "experiment=finetune")
    return found


def resume_command(arguments: Sequence[str], given: Sequence[str], folder: str) -> str:
    """The command that resumes a run. It repeats flags such as ``--config-dir``, which are not saved with the run."""
    flags = [argument for argument in arguments if argument not in given]
    return shlex.join(["optimus", "train", *flags, f"resume={min(folder, os.path.relpath(folder), key=len)}"])


def keep_overrides(folder: str) -> None:
    """Copy a run's overrides for ``resume=``, as Hydra replaces its own file even for a command that is refused."""
    if (latest := folder / _LATEST).exists():
        os.replace(shutil.copyfile(latest, latest.with_suffix(".partial")), folder / _TRAINED)


def _with_columns(arguments: list[str]) -> list[str]:
    """Pass ``data.columns=`` as one text. Hydra refuses most names, and a shell splits unquoted braces at commas."""
    given = [argument for argument in arguments if key_of(argument) == "data.columns" and "=" in argument]
    if not given or given[-1].endswith("=null"):
        return arguments
    pairs = ",".join(_unquoted(argument.partition("=")[2]).strip("{}") for argument in given)
    place, others = arguments.index(given[0]), [argument for argument in arguments if argument not in given]
    key = given[0].partition("=")[0]
    return [*others[:place], f"{key}={QuotedString(pairs, Quote.double).with_quotes()}", *others[place:]]


def _planned(arguments: list[str]) -> list[str]:
    """Replace ``plan=FILE`` with that plan's overrides, except those that the command line gives itself."""
    place = next((index for index, argument in enumerate(arguments) if argument.startswith("plan=")), None)
    if place is None:
        return arguments
    saved, given = SavedPlan.load(_unquoted(arguments.pop(place).removeprefix("plan="))), set(map(key_of, arguments))
    given |= {"strategy.encoders" for key in given if re.fullmatch(r"strategy\.encoders\.[ptd]p", key)}
    place = min([place, *(index for index, argument in enumerate(arguments) if argument.startswith("strategy."))])
    added = (each for each in _plan_overrides(saved) if key_of(each) not in given)
    return [*arguments[:place], *added, *arguments[place:]]


def _plan_overrides(plan: SavedPlan) -> list[str]:
    """A saved plan as overrides of `optimus train`'s config."""
    encoders = {name: {"_target_": "optimus_lightning.Plan", **asdict(own)} for name, own in plan.encoders.items()}
    values = {
        **{f"strategy.llm.{key}": value for key, value in asdict(plan.llm).items()},
        **{f"strategy.{key}": value for key, value in plan.arguments().items() if key not in ("llm", "encoders")},
        "trainer.devices": plan.devices,
        "trainer.num_nodes": plan.num_nodes,
        "trainer.accumulate_grad_batches": plan.accumulate_grad_batches,
        "data.batch_size": plan.batch_size,
        **({"trainer.precision": plan.precision} if plan.precision else {}),
    }
    # A mapping would be merged into the one plan that the config has for all encoders, so that is removed first.
    replaced = ["~strategy.encoders", f"+strategy.encoders={_written(encoders)}"]
    return [*(f"{key}={_written(value)}" for key, value in values.items()), *replaced]


def _written(value: Any) -> str:
    """A value in Hydra's override grammar, which is JSON without quotes around keys."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_written(each)}' for key, each in value.items())}}}"
    return json.dumps(value, separators=(",", ":"))


def _resumed(arguments: list[str]) -> list[str]:
    """Replace ``resume=FOLDER`` with that run's saved overrides, except those that the command line gives again."""
    place = next((index for index, argument in enumerate(arguments) if argument.startswith("resume=")), None)
    if place is None:
        return arguments
    folder = arguments.pop(place).removeprefix("resume=")
    try:
        file = folder / (_TRAINED if (folder / _TRAINED).exists() else _LATEST)
        saved = OmegaConf.to_container(OmegaConf.load(file), resolve=False)
    except OSError:
        raise OptimusError(f"resume={folder} is not a run's output folder: it has no .hydra/overrides.yaml.") from None
    earlier = [str(override) for override in saved or () if key_of(str(override)) not in _RESUMING]
    for argument in arguments:
        if (
            _FIXED.fullmatch(key := key_of(argument))
            and key not in _FREE
            and _protected(argument, False) not in earlier
        ):
            cause = f"resume={folder} cannot change {key}, as the checkpoint goes on with the run's own."
            raise OptimusError(f"{cause} Leave it out, or export the checkpoint and start a new run from that.")
    run_dir = QuotedString(folder.replace("${", r"\${"), Quote.double).with_quotes()
    given = set(map(key_of, arguments))
    added = [each for each in (*earlier, f"hydra.run.dir={run_dir}", "ckpt_path=last") if key_of(each) not in given]
    return [*arguments[:place], *added, *arguments[place:]]


def swept_keys() -> list[str]:
    """The keys in which the jobs of the running sweep differ. A job is started with the sweep's own command line."""
    keys = list(OmegaConf.select(HydraConfig.get(), "sweeper.params") or ())  # type: ignore[arg-type]
    for argument in sys.argv[1:]:
        with suppress(HydraException):  # a flag, or its value
            keys += [key_of(argument)] * OverridesParser.create().parse_override(argument).is_sweep_override()
    return keys


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def typed_overrides(kind: str = "task") -> list[str]:
    """The running command's overrides as they were typed: those of the ``"task"``, or of ``"hydra"`` itself."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides, resolve=False)
    return overrides[kind]


def _protected(argument: str, sweeps: bool) -> str:
    """Quote a path so that Hydra takes it as typed. Only a list, or a sweep's choices, is split at its commas."""
    key, equals, value = argument.partition("=")
    if key.lstrip("+") not in _PATHS or not equals:
        return argument
    if os.path.exists(value) and value != "null":
        return f"{key}={_literal(value)}"
    if key.lstrip("+") in _LISTS and value.startswith("[") and value.endswith("]"):
        return f"{key}=[{_each(value[1:-1])}]"
    return f"{key}={_each(value) if sweeps else _literal(_unquoted(value))}"


def _each(values: str) -> str:
    found = re.findall(r"""\s*("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^,]+)""", values)
    return ",".join(_literal(_unquoted(value.strip())) for value in found)


def _unquoted(value: str) -> str:
    if value[:1] in ("'", '"'):
        try:
            return str(OverridesParser.create().parse_override(f"key={value}").value())
        except HydraException:  # The quote is part of the name.
            return value
    return value


def _literal(text: str) -> str:
    text = os.path.expanduser(text)  # A shell does not, after a key with a dot.
    if "${" in text and not _ESCAPED.fullmatch(text):
        text = f"${{literal:'{quote(text)}'}}"
    return text if _PLAIN.fullmatch(text) else QuotedString(text, Quote.double).with_quotes()


@contextmanager
def exit_on_bad_input(command: str) -> Iterator[None]:
    """End ``optimus COMMAND`` with one message and status 1 on an ``OptimusError``, even if Hydra has wrapped it."""
    try:
        yield
    except (OptimusError, InstantiationException) as error:
        cause = error if isinstance(error, OptimusError) else error.__cause__
        if os.environ.get("HYDRA_FULL_ERROR") == "1" or not isinstance(cause, OptimusError):
            raise
        raise SystemExit(f"optimus {command}: {cause}\nSet HYDRA_FULL_ERROR=1 for a stack trace.") from cause


def check_keys(command: str, cfg: DictConfig, keys: Collection[str]) -> None:
    for key in cfg:
        if key not in keys:
            sys.exit(f"optimus {command} has no key {key!r}. Keys begin with one of: {', '.join(keys)}.")


def writable(key: str, value: object) -> Path:
    """Checks an output's path before the work that a bad one would waste."""
    if not isinstance(value, str):
        raise OptimusError(f"{key}={value!r} is invalid: give the path of a JSON file.")
    path = Path(value).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OptimusError(f"{key}={value} cannot be written: give the path of a file in a writable folder.")
    return path
