"""The one table by which the research core finds what `camix/tools/` adds to it.

The core imports no tool. It looks one up here when a user asks for what only a tool can do, so a
fork can delete that folder.
"""

import importlib.util
import pkgutil
from typing import Any

from camix.errors import InputError

# What each tool is for, and where it is.
TOOLS = {
    "reading your own data": "camix.tools.files.inputs:read_data",
    "reading arrays from Python": "camix.tools.files.array_sets:as_source",
    "reading inputs from files": "camix.tools.files.inputs:read_files",
    "evaluating new data or a calibration": "camix.tools.predict.new_data:evaluate",
    "preparing to adapt": "camix.tools.adaptation.batch_norm:batch_norm_baseline",
    "trying adaptation": "camix.tools.adaptation.scenarios:try_adapting",
    "the table of adaptation": "camix.tools.adaptation.scenarios:adaptation_table",
    "further commands": "camix.tools.commands:add_commands",
}


def has_tools() -> bool:
    """Whether this copy of camix has its `tools/` folder."""
    return importlib.util.find_spec("camix.tools") is not None


def tool(purpose: str) -> Any:
    """The function that `TOOLS` has for this `purpose`."""
    if not has_tools():
        raise InputError(f"This copy of camix has no camix/tools/, which is needed for {purpose}.")
    return pkgutil.resolve_name(TOOLS[purpose])
