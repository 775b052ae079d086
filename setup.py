"""Installs the files that start the bridge at interpreter startup. All other settings are in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithBridgeHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel ignores build_lib; its own root is the install command's library.
        install_command = self.get_finalized_command("install")
        root = Path(vars(install_command)["install_lib"] if self.editable_mode else self.build_lib)
        (root / "charnmt_bridge.start").write_text("charnmt_bridge:install\n")
        # The equivalent before PEP 829, for the CUDA tests' Python 3.12. It sorts after `__editable__*.pth`.
        (root / "charnmt_bridge.pth").write_text("import charnmt_bridge; charnmt_bridge.install()\n")


setup(cmdclass={"build_py": BuildWithBridgeHook})
