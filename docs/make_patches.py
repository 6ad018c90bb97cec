"""Writes docs/reference/patches.md from the probe's table. Run it after changing that."""

from pathlib import Path

from mendrun.probe.patch_table import PATCHES

PAGE = Path(__file__).parent / "reference" / "patches.md"
INTRODUCTION = """\
# What the probe patches

<!-- Made from launcher/mendrun/probe/patch_table.py by docs/make_patches.py. Edit those. -->

The probe wraps some functions of the libraries that a job imports, and reads some of their private
names. If a release lacks one, only the capability that needs it is turned off. The job runs on, and
mendrun says so once, as the library is imported:

```text
Warning: Rescue is off: Lightning 2.9 has no `on_advance_end`.
```

`mendrun check` gives the same line without a launch. It reads the source of torch and of the
libraries that the script itself imports, as installed beside mendrun. So it can miss a name that
the running job finds missing, such as one in compiled code.

Nothing is turned off for a name with a remark in brackets. A name that is still there but has
changed its meaning is not found in this way: if a hook then raises, it is removed with a warning.
`make test-versions` checks these names, and a rescue, against the oldest and the newest supported
releases.

Outside this table, the probe replaces `os.listdir` and `os.scandir`, to hide mendrun's folders from
the job. While a rescue is written, that thread also gets stand-ins for the collectives and for
`numpy.random.get_state`.
"""


def page():
    parts = [INTRODUCTION]
    for library in dict.fromkeys(row.library.name for row in PATCHES):
        rows = [row for row in PATCHES if row.library.name == library]
        parts.append(f"## {library}\n")
        lines = ["| Capability | Without it | Wrapped | Only used |", "| --- | --- | --- | --- |"]
        for capability in dict.fromkeys(row.capability for row in rows):
            own = [row for row in rows if row.capability is capability]
            wrapped = names(row for row in own if row.kind == "wrapped")
            used = names(row for row in own if row.kind != "wrapped")
            lines.append(f"| {capability.name} | {capability.without} | {wrapped} | {used} |")
        parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


def names(rows):
    return ", ".join(dict.fromkeys(map(name_of, rows)))


def name_of(row):
    """Gives a class with its member, or else a function with its module."""
    path = ".".join(filter(None, (row.module, row.attribute))).split(".")
    return f"`{'.'.join(path[-2:])}`" + (f" ({row.optional})" if row.optional else "")


if __name__ == "__main__":
    PAGE.write_text(page())
