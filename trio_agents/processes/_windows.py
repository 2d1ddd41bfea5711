"""A command's tree on Windows: a job object, which the system ends if the host dies."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from ctypes import wintypes
from typing import Any

import trio

from trio_agents.processes._launch import Launch

assert sys.platform == "win32"

CREATE_SUSPENDED = 0x4
PROCESS_ACCESS = 0x1 | 0x100 | 0x800  # TERMINATE, SET_QUOTA and SUSPEND_RESUME
KILL_ON_JOB_CLOSE = 0x2000
BASIC_ACCOUNTING = 1  # this and the next are classes of information about a job
EXTENDED_LIMITS = 9

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
kernel32.CreateJobObjectW.restype = kernel32.OpenProcess.restype = wintypes.HANDLE
ntdll = ctypes.WinDLL("ntdll")


class BasicLimits(ctypes.Structure):
    _fields_ = (
        ("UserTimeLimits", ctypes.c_int64 * 2),
        ("LimitFlags", wintypes.DWORD),
        ("WorkingSetSizes", ctypes.c_size_t * 2),
        ("ActiveProcessLimit", wintypes.DWORD),
        ("Affinity", ctypes.c_size_t),
        ("PriorityClass", wintypes.DWORD),
        ("SchedulingClass", wintypes.DWORD),
    )


class ExtendedLimits(ctypes.Structure):
    _fields_ = (
        ("Basic", BasicLimits),
        ("IoCounters", ctypes.c_uint64 * 6),
        ("MemoryLimitsAndPeaks", ctypes.c_size_t * 4),
    )


class Accounting(ctypes.Structure):
    _fields_ = (
        ("Times", ctypes.c_int64 * 4),
        ("TotalPageFaultCount", wintypes.DWORD),
        ("TotalProcesses", wintypes.DWORD),
        ("ActiveProcesses", wintypes.DWORD),
        ("TotalTerminatedProcesses", wintypes.DWORD),
    )


def checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def buffer(structure: ctypes.Structure) -> tuple[object, int]:
    return ctypes.byref(structure), ctypes.sizeof(structure)


class JobObject:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._job = wintypes.HANDLE(checked(kernel32.CreateJobObjectW(None, None)))
        self._running = False

    def options(self) -> dict[str, Any]:
        command, env = self._launch.command, self._launch.env
        if not isinstance(command, str):
            # CreateProcess looks neither in the new PATH nor for the .cmd files that npm installs.
            program = shutil.which(command[0], path=os.pathsep.join(os.get_exec_path(env)))
            command = [program or command[0], *command[1:]]
            batch = command[0].lower().endswith((".bat", ".cmd"))
            if batch and set("".join(command[1:])) & set('"%&<>^|!\r\n'):
                raise OSError(
                    "cmd.exe would take these arguments to a batch file for commands. "
                    "Run the program that the batch file starts"
                )
        return {
            "command": command,
            "shell": isinstance(command, str),
            "env": env,
            # Suspended, so that it can start nothing before it is in the job.
            "creationflags": CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
        }

    async def start(self, process: trio.Process) -> int:
        limits = ExtendedLimits(BasicLimits(LimitFlags=KILL_ON_JOB_CLOSE))
        checked(kernel32.SetInformationJobObject(self._job, EXTENDED_LIMITS, *buffer(limits)))
        handle = wintypes.HANDLE(checked(kernel32.OpenProcess(PROCESS_ACCESS, False, process.pid)))
        try:
            checked(kernel32.AssignProcessToJobObject(self._job, handle))
            if status := ntdll.NtResumeProcess(handle):
                raise ctypes.WinError(ntdll.RtlNtStatusToDosError(status))
        finally:
            kernel32.CloseHandle(handle)
        self._running = True
        return process.pid

    async def end(self, process: trio.Process) -> int | None:
        if not self._running:
            process.kill()
        elif process.returncode is None:
            with suppress(OSError):  # a host with no console cannot ask politely
                process.send_signal(signal.CTRL_BREAK_EVENT)
                await self._wait_until_empty(self._launch.grace)
        kernel32.TerminateJobObject(self._job, 1)
        await self._wait_until_empty(5)
        return await process.wait()

    def close(self) -> None:
        kernel32.CloseHandle(self._job)

    async def _wait_until_empty(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            while self._active():  # noqa: ASYNC110  (a job has no event for this)
                await trio.sleep(0.01)

    def _active(self) -> int:
        counts = Accounting()
        kernel32.QueryInformationJobObject(self._job, BASIC_ACCOUNTING, *buffer(counts), None)
        return int(counts.ActiveProcesses)
