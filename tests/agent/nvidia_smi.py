"""Reads `nvidia-smi -q`, as text or XML, into one tree whose tags are in snake case."""

import re
from xml.etree import ElementTree


def read_dump(path):
    if path.suffix == ".xml":
        return ElementTree.parse(path).getroot()
    root = ElementTree.Element("log")
    parents = [(-1, root)]
    for line in filter(str.strip, path.read_text().splitlines()):
        indent = len(line) - len(line.lstrip())
        label, _, value = line.partition(" : ")
        tag = "gpu" if line.startswith("GPU ") else re.sub(r"\W+", "_", label.strip().lower())
        while parents[-1][0] >= indent:
            parents.pop()
        element = ElementTree.SubElement(parents[-1][1], tag)
        element.text = value.strip()
        parents.append((indent, element))
    return root


def number(element, *paths):
    """The first of the paths that holds one. N/A and the like are None."""
    for path in paths:
        if match := re.match(r"\d+(\.\d+)?", (element.findtext(path) or "").strip()):
            return float(match[0]) if match[1] else int(match[0])
    return None


def switch(element, *paths):
    words = {"Enabled": True, "Yes": True, "Disabled": False, "No": False}
    return next((words[text] for path in paths if (text := element.findtext(path)) in words), None)


def processes(gpu):
    """Each as its pid, MiB, type, GPU instance and compute instance."""
    tags = (
        ("pid", "process_id"),
        ("used_memory", "used_gpu_memory"),
        ("type",),
        ("gpu_instance_id",),
        ("compute_instance_id",),
    )
    listing = gpu.find("processes")
    columns = [
        [element for element in ([] if listing is None else listing.iter()) if element.tag in names] for names in tags
    ]
    return [
        tuple(
            None if row >= len(column) else column[row].text if column is columns[2] else number(column[row], ".")
            for column in columns
        )
        for row in range(len(columns[0]))
    ]
