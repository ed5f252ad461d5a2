"""Listing the public folders while a server rewrites them."""

import os
from contextlib import suppress

from promlake.common.units import date_of, day_of

# Up to this many days are tried by name, so that a short range never lists the history.
DAYS_TRIED_BY_NAME = 8


def date_folder(day: int) -> str:
    return f"date={date_of(day)}"


def hour_folder(hour: int) -> str:
    """`hour` counts from 1970."""
    return f"{date_folder(hour // 24)}/hour={hour % 24:02d}"


def stored_days(table_path: str, days: range) -> list[int]:
    if len(days) <= DAYS_TRIED_BY_NAME:
        return [day for day in days if os.path.isdir(f"{table_path}/{date_folder(day)}")]
    found = []
    for name in _values_of("date", table_path):
        with suppress(ValueError):
            found.append(day_of(name))
    return [day for day in found if day in days]


def stored_hours(table_path: str, hours: range) -> list[int]:
    return [
        hour
        for day in stored_days(table_path, days_of(hours))
        for name in _values_of("hour", f"{table_path}/{date_folder(day)}")
        if name.isdecimal() and (hour := day * 24 + int(name)) in hours
    ]


def days_of(hours: range) -> range:
    return range(hours[0] // 24, hours[-1] // 24 + 1) if hours else range(0)


def parquet_names(folder: str) -> list[str]:
    """The files of one version of a partition.

    A rewrite exchanges the folder and then empties the old one, so a listing only counts if the folder
    was still in place after it.
    """
    while True:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return []
        try:
            with suppress(FileNotFoundError):
                names = os.listdir(descriptor)
                if os.path.samestat(os.fstat(descriptor), os.stat(folder)):
                    return sorted(name for name in names if name.endswith(".parquet"))
        finally:
            os.close(descriptor)


def _values_of(key: str, folder: str) -> list[str]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return [name.removeprefix(f"{key}=") for name in names if name.startswith(f"{key}=")]
