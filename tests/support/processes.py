"""Helpers for checking on operating system processes."""

import psutil


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_pids(path):
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []
