"""What the golden tests need to know of the Python and libraries that made the golden files."""

import re
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import tokenizers

from pipeline import Loader
from pipeline.legacy.state import SETTINGS
from pipeline.planning.context import Context

# `orders-v4.json` pins the new ones.
CHANGED_DEFAULTS = {"shares last rows", "carries rows over", "lanes follow blocks"}


def keys_are_as_released():
    """Whether the versions that go into keys are those of the golden files.

    With others, the rows are checked all the same, but what has code in its key is made again.
    """
    libraries = np.__version__, pa.__version__, tokenizers.__version__
    return sys.version_info[:2] == (3, 11) and libraries == ("2.4.6", "27.0.0", "0.23.3")


def load(loader, state, is_edited=False):
    """Load a state. One of version 3 cannot tell an upgrade from an edit, so it is vouched for."""
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        vouch = re.search(r"vouch='(\w+)'", str(error))
        if not vouch or (keys_are_as_released() and not is_edited):
            raise
        loader = Loader(loader.pipeline, allow_changes=loader.allow_changes, vouch=vouch[1])
        loader.load_state_dict(state)
    return loader


def as_released():
    """A block in which a new run has the defaults that releases up to 9f4b0b2 had for its order."""
    setting = Context.setting

    def released(context, name, default):
        return setting(context, name, SETTINGS[name] if name in CHANGED_DEFAULTS else default)

    return mock.patch.object(Context, "setting", released)
