"""--help, `sluice keys`, and the manual's page that comes from them."""

import re

import pytest

from harness import CHECKOUT


@pytest.mark.long
def test_every_command_describes_its_arguments(sluice):
    listing = sluice.tool("--help").split("Subcommands:\n")[1].split("\n\n")[0]
    commands = re.findall(r"^  (\w+) +\w", listing, re.MULTILINE)
    assert {"train", "plan", "eval", "export", "inspect", "report", "doctor"} <= set(commands)
    for command in commands:
        text = sluice.tool(command, "--help").split("Settings, with their defaults")[0]
        assert f"Usage: sluice {command}" in text
        # An argument's help follows it after two spaces, or on the next line.
        for argument in re.findall(r"^  \S.*(?:\n {4,}.*)?", text, re.MULTILINE):
            assert re.search(r"\S\s{2,}\w", argument), f"{command}: {argument}"


def test_keys_describes_a_key_or_a_section(sluice):
    def listed(topic):
        return re.findall(r"^  (\S+) = ", sluice.tool("keys", topic), re.MULTILINE)

    assert listed("optimizer.lr") == listed("lr") == ["optimizer.lr"]
    assert listed("export")[:2] == ["export.at_end", "export.which"]
    assert "Did you mean scaler?" in sluice.tool("keys", "scalar", status=2)


def test_the_manuals_page_is_current(sluice):
    page = (CHECKOUT / "docs/configuration.md").read_text()
    remedy = "run: build/bin/sluice keys --markdown > docs/configuration.md"
    assert page == sluice.tool("keys", "--markdown"), remedy
