"""The values of ``schedule=``. Each module here defines one ``PRESET``."""

from importlib import import_module

from optimus_lightning.schedule.preset import Preset

_MODULES = ("auto", "first_stage", "balanced", "phases", "optimus", "disttrain", "dip", "gpipe")

PRESETS: dict[str, Preset] = {name: import_module(f"{__name__}.{name}").PRESET for name in _MODULES}
