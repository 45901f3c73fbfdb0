"""Skills, as the model meets them."""

import pytest
import skills_ref

from midstream import Agent, UsageError
from midstream.gadgets import Skills
from midstream.testing import ScriptedModel

PLAIN = "---\nname: pdf\ndescription: Fills in forms, café style.\n---\n\n# Steps\n\nOne.\n---\nTwo.\n"
BODY = "# Steps\n\nOne.\n---\nTwo."


def save(root, folder, text, name="SKILL.md"):
    (root / folder).mkdir(parents=True, exist_ok=True)
    (root / folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root / folder


async def use(skills, **parameters):
    """The system prompt, and the call's result."""
    model = ScriptedModel([[ScriptedModel.call("UseSkill", parameters)], "Done."], protocol="native")
    result = await Agent(model, gadgets=[skills]).run("Go")
    return model.requests[0].system, result.steps[0].results[0]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace(": ", ":\xa0"),
        "\n\n" + PLAIN.replace("---\nname", "--- \nName").replace("description", "Description"),
        PLAIN.replace("name: pdf\n", ""),
        PLAIN.replace("name: pdf", "name:\tpdf\nargument-hint: [a] [b]\nmetadata:\n\tv: 1\ntags: [a, b]"),
    ],
)
async def test_the_prompt_has_the_description_and_the_call_gives_the_body(tmp_path, data):
    save(tmp_path, "documents/pdf", data, "skill.md")
    system, result = await use(Skills(tmp_path), name="PDF")
    assert system.endswith("\n- pdf: Fills in forms, café style.")
    assert result.text == BODY


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("a-1", "description: >-\n  Folded\n  lines.\nlicense: MIT\nallowed-tools: Bash(git:*) Read"),
        ("no", 'description: "Quoted: \\"yes\\""\nmetadata:\n  version: "1.0"\ncompatibility: Needs git'),
        ("007", "description: |\n  Two\n  lines # kept\n# a comment"),
        ("données", "description: 1.10 # dropped"),
        ("x" * 64, f"description: {'y' * 1024}"),
    ],
)
async def test_a_valid_skill_is_read_as_the_reference_library_reads_it(tmp_path, name, rest):
    folder = save(tmp_path, name, f"---\nname: {name}\n{rest}\n---\nBody")
    assert skills_ref.validate(folder) == []
    expected = skills_ref.read_properties(folder)
    system, result = await use(Skills(folder), name=expected.name)
    assert system.endswith(f"\n- {expected.name}: {' '.join(expected.description.split())}")
    assert result.text == "Body"


@pytest.mark.parametrize("description", ["Use when: it's\n  due", '"Ship" it', "[Beta] Ships", "`x` *y*"])
async def test_a_description_that_is_not_quite_yaml_is_taken_as_written(tmp_path, description):
    save(tmp_path, "a", f"---\nname: Other Name\ndescription: {description}\n---\nBody")
    system, _ = await use(Skills(tmp_path), name="Other Name")
    assert system.endswith(f"- Other Name: {' '.join(description.split())}")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("# Only text", "no header"),
        ("---\nname: x\n", "has no end"),
        ("---\nname: x\n---\n", "no description"),
        ("---\nname: x\ndescription: [open\n---\n", "not valid YAML at line 3"),
        ("---\n- x\n---\n", "not a list of fields"),
        (f"---\nx:\n  {'[' * 600}\n---\n", "not valid YAML"),
        (f"---\nname: {'x' * 65}\ndescription: d\n---\n", "at most 64"),
        (PLAIN, "named 'pdf' too"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "binary"),
        (PLAIN + "x" * 10**6, "over the limit"),
    ],
    ids=range(10),
)
def test_a_broken_skill_is_named_and_costs_no_other(tmp_path, caplog, data, cause):
    save(tmp_path, "pdf", PLAIN)
    broken = save(tmp_path, "troubled", data)
    skills = Skills(tmp_path)
    assert skills.names == ("pdf",)
    (problem,) = skills.problems
    assert str(broken) in problem
    assert cause in problem
    assert caplog.messages == [problem]


async def test_other_files_are_listed_readable_and_confined(tmp_path):
    folder = save(tmp_path, "skills/pdf", PLAIN)
    save(folder, "references", "Fields.", "forms.md")
    save(folder, ".", "KEY=private", ".env")
    save(tmp_path, ".", "private", "outside.md")
    (folder / "out.md").symlink_to(tmp_path / "outside.md")
    (folder / "key.md").symlink_to(".env")
    skills = Skills(tmp_path / "skills")
    assert "references/forms.md" in (await use(skills, name="pdf"))[1].text
    assert (await use(skills, name="pdf", file_path="references/forms.md"))[1].text == "Fields."
    for path in ("../../outside.md", str(tmp_path / "outside.md"), "out.md", ".env", "key.md", "a\0", "none"):
        _, result = await use(skills, name="pdf", file_path=path)
        assert result.text.startswith("Cannot read")
    assert "The nearest are: pdf" in (await use(skills, name="../pdf"))[1].text


async def test_the_earlier_folder_wins_and_links_are_followed_once(tmp_path):
    save(tmp_path, "first/pdf", PLAIN)
    save(tmp_path, "second/pdf", PLAIN.replace("One", "Other"))
    save(tmp_path, "second/deploy", "---\ndescription: d\ndisable-model-invocation: true\n---\nShip")
    (tmp_path / "first/loop").symlink_to(".")
    skills = Skills(tmp_path / "first", tmp_path / "second")
    system, result = await use(skills, name="pdf")
    assert (skills.problems, result.text, "deploy" in system) == ((), BODY, False)


def test_no_skills_offer_no_gadget_and_a_missing_folder_is_an_error(tmp_path):
    assert list(Skills(tmp_path)) == []
    with pytest.raises(UsageError, match="is not a folder"):
        Skills(tmp_path / "missing")
    with pytest.raises(UsageError, match="one or more folders"):
        Skills([tmp_path])


def test_letters_lost_to_an_old_code_page_are_warned_of(root, caplog):
    (root / "SKILL.md").write_bytes("---\nname: menu\ndescription: For a café\n---\nGo.".encode("cp1252"))
    assert Skills(root).names == ("menu",)
    assert "SKILL.md is not all UTF-8" in caplog.text
