"""A build hook that takes the agent's sources from the root of the repository, two directories up."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AgentSourcesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project = Path(self.root)
        # A source distribution has no repository around it, and holds the sources and the licence itself.
        is_sdist = (project / "PKG-INFO").exists()
        root = project if is_sdist else project.parents[1]
        build_data["force_include"].update({str(root / path): path for path in self.config["sources"]})
        if not is_sdist:
            section = "extra_metadata" if self.target_name == "wheel" else "force_include"
            build_data[section][str(root / "LICENSE")] = "LICENSE"
