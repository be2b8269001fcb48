"""Imports the original libraries' real modules without the heavy packages that those modules never use."""

import enum
import importlib
import inspect
import sys
import types
from importlib.util import find_spec


def _empty(name, **attributes):
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(attributes)


def _skip_inits(*packages):
    for name in packages:
        if name not in sys.modules:
            _empty(name, __path__=find_spec(name).submodule_search_locations)


def speechbrain():
    _empty("torchaudio", __version__="2.9.0")
    return importlib.import_module("speechbrain.utils.distributed")


def composer():
    _skip_inits("composer", "composer.utils")
    _empty("composer.utils.device", get_device=None, is_hpu_installed=lambda: False)
    return importlib.import_module("composer.utils.dist")


def qadence():
    _skip_inits("qadence", "qadence.ml_tools", "qadence.ml_tools.train_utils")
    _empty("qadence.types", ExecutionType=enum.StrEnum("ExecutionType", ["TORCHRUN", "DEFAULT"]))
    return importlib.import_module("qadence.ml_tools.train_utils.distribution")


def parameters(function):
    return [(each.name, repr(each.default)) for each in inspect.signature(function).parameters.values()]
