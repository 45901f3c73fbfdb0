"""Gadgets that give an agent files, commands and a way to ask its user."""

from midstream._gadget.gadget import WebSearch
from midstream.gadgets._ask_user import AskUser
from midstream.gadgets._paths import PathSandboxException, validate_path_is_within_cwd
from midstream.gadgets._skills import Skills
from midstream.gadgets._workspace import WorkingDirectory as _WorkingDirectory
from midstream.gadgets._workspace import Workspace

__all__ = [
    "AskUser",
    "EditFile",
    "ListDirectory",
    "PathSandboxException",
    "ReadCommand",
    "ReadFile",
    "RunCommand",
    "SearchFiles",
    "Skills",
    "StopCommand",
    "WebSearch",
    "Workspace",
    "WriteFile",
    "ask_user",
    "edit_file",
    "list_directory",
    "read_command",
    "read_file",
    "run_command",
    "search_files",
    "stop_command",
    "validate_path_is_within_cwd",
    "write_file",
]

_here = _WorkingDirectory()

ListDirectory = list_directory = _here.ListDirectory
SearchFiles = search_files = _here.SearchFiles
ReadFile = read_file = _here.ReadFile
WriteFile = write_file = _here.WriteFile
EditFile = edit_file = _here.EditFile
RunCommand = run_command = _here.RunCommand
ReadCommand = read_command = _here.ReadCommand
StopCommand = stop_command = _here.StopCommand
ask_user = AskUser
