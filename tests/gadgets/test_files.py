import asyncio
import errno
import fcntl
import os
import stat
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from midstream import Document, GadgetCall, GadgetError, Image
from midstream.gadgets import Workspace

TEXT = "Le café est déjà prêt, à côté de la fenêtre.\nVoilà la deuxième ligne.\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_a_file_reads_the_same_however_it_was_saved(workspace, root, codec, ending):
    (root / "f").write_bytes(TEXT.replace("\n", ending).encode(codec))
    assert (await workspace.read_file.invoke({"filePath": "f"})).result == TEXT


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ({"start_line": 2}, "b\nc"),
        ({"end_line": 2}, "a\nb\n"),
        ({"start_line": 3, "end_line": 99}, "c"),
        ({"start_line": 4}, "start_line is 4, but the file ends at line 3."),
        ({"start_line": 3, "end_line": 2}, "end_line (2) is before start_line (3)."),
    ],
)
async def test_a_range_of_lines(workspace, root, lines, expected):
    (root / "f").write_text("a\nb\nc")
    result = await workspace.read_file.invoke({"file_path": "f", **lines})
    assert (result.result or result.error) == expected


@pytest.mark.parametrize("text", ["\x1b[31mx\x1b[0m\n" * 9, "x\n\f\n", "x\v", "N\bN\a\n", "x\n\x1a"])
async def test_the_control_characters_of_logs_and_old_files_are_plain_text(workspace, root, text):
    (root / "f").write_text(text + "end")
    await workspace.edit_file("f", "end", "é")
    assert workspace.read_file("f") == (root / "f").read_text("utf-8") == text + "é"


def test_a_long_file_is_read_page_by_page(workspace, root):
    text = "".join(f"{number:099}\n" for number in range(1500))
    (root / "f").write_text(text)
    page, advice = workspace.read_file("f").split("[")
    assert advice == "Lines 1-1000 of 1500 shown. Read on with start_line=1001.]"
    assert page + workspace.read_file("f", start_line=1001) == text


def test_a_line_longer_than_a_page_is_cut(workspace, root):
    (root / "f").write_text("x" * 350_000 + "\nnext\n")
    assert workspace.read_file("f").startswith("x" * 100_000 + "\n[Line 1 is cut")
    assert workspace.read_file("f", start_line=2) == "next\n"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_bytes(bytes(range(256))), "binary"),
        (lambda path: path.mkdir(), "directory"),
        (os.mkfifo, "pipe"),
        (lambda path: None, "does not exist"),
    ],
)
async def test_what_is_not_text_is_refused(workspace, root, make, message):
    make(root / "f")
    assert message in (await workspace.read_file.invoke({"file_path": "f"})).error
    assert (
        message in (await workspace.edit_file.invoke({"file_path": "f", "search": "a", "replace": "b"})).error
    )


async def test_a_device_is_refused(workspace, root):
    try:
        os.mknod(root / "f", stat.S_IFCHR | 0o600, Path(os.devnull).stat().st_rdev)
    except PermissionError:
        pytest.skip("only a privileged user can make a device")
    assert "device" in (await workspace.read_file.invoke({"file_path": "f"})).error


async def test_a_file_over_the_limit_is_not_edited(workspace, root):
    (root / "f").write_bytes(b"a" + b"\n" * 20_000_000)
    result = await workspace.edit_file.invoke({"file_path": "f", "search": "a", "replace": "b"})
    assert "limit of 20 MB" in result.error


async def test_a_read_only_file_is_not_replaced(workspace, root, monkeypatch):
    (root / "f").write_text("old")
    # A privileged user may write any file, whatever its mode.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert "read-only" in (await workspace.write_file.invoke({"file_path": "f", "content": "new"})).error
    assert (root / "f").read_text() == "old"


@pytest.mark.parametrize("content", ["", "é\r\nno final newline"])
async def test_a_write_makes_folders_and_is_exact(workspace, root, content):
    await workspace.write_file("a/b/c.txt", content)
    assert (root / "a/b/c.txt").read_bytes() == content.encode()
    assert [path.name for path in (root / "a/b").iterdir()] == ["c.txt"]


async def test_modes_and_links_stay(workspace, root):
    (root / "run").write_text("old")
    (root / "run").chmod(0o751)
    (root / "link").symlink_to("run")
    await workspace.write_file("link", "new")
    await workspace.edit_file("link", "new", "newer")
    assert (root / "link").is_symlink()
    assert ((root / "run").read_text(), (root / "run").stat().st_mode & 0o777) == ("newer", 0o751)


@pytest.mark.parametrize(
    "path", ["folder", "pipe", "new/", "file/below", f"new/{'long' * 99}/f"], ids="{:.12}".format
)
async def test_a_write_that_cannot_be_made_leaves_nothing(workspace, root, path):
    (root / "folder").mkdir()
    (root / "file").touch()
    os.mkfifo(root / "pipe")
    assert "Cannot write" in (await workspace.write_file.invoke({"file_path": path, "content": "x"})).error
    assert sorted(path.name for path in root.rglob("*")) == ["file", "folder", "pipe"]


@pytest.mark.parametrize("path", ["f", "new/folder/f"])
async def test_a_full_disk_leaves_no_trace(workspace, root, monkeypatch, path):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (root / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space" in (await workspace.write_file.invoke({"file_path": path, "content": "new"})).error
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("f", "old")]


@pytest.fixture
def slow_disk(monkeypatch):
    disk = SimpleNamespace(busy=threading.Event(), done=threading.Event())
    monkeypatch.setattr(os, "fsync", lambda descriptor: (disk.busy.set(), disk.done.wait(10)))
    return disk


async def test_a_cancel_leaves_the_old_file_even_when_the_thread_goes_on(workspace, root, slow_disk):
    (root / "f").write_text("old")
    task = asyncio.create_task(workspace.write_file.invoke({"file_path": "f", "content": "new"}))
    await asyncio.to_thread(slow_disk.busy.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    slow_disk.done.set()
    await asyncio.get_running_loop().shutdown_default_executor()
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("f", "old")]


async def test_a_file_saved_during_an_edit_is_not_overwritten(workspace, root, slow_disk):
    (root / "f").write_text("old")
    task = asyncio.create_task(
        workspace.edit_file.invoke({"file_path": "f", "search": "old", "replace": "new"})
    )
    await asyncio.to_thread(slow_disk.busy.wait)
    (root / "f").write_text("the user's work")
    slow_disk.done.set()
    assert "changed it meanwhile" in (await task).error
    assert (root / "f").read_text() == "the user's work"


def test_previews_write_nothing(workspace, root):
    def preview(name, **parameters):
        return workspace.preview(GadgetCall(name, parameters, "call"))

    (root / "f").write_text("a\nb\n")
    (root / "image").write_bytes(bytes(range(256)))
    assert preview("EditFile", filePath="f", search="b", replace="c") == (
        "--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n a\n-b\n+c\n"
    )
    assert preview("WriteFile", file_path="d/new", content="x") == (
        "--- /dev/null\n+++ b/d/new\n@@ -0,0 +1,1 @@\n+x\n\\ No newline at end of file\n"
    )
    assert "256 bytes" in preview("WriteFile", file_path="image", content="x")
    assert preview("ReadFile", file_path="f") is None
    with pytest.raises(GadgetError, match="not found"):
        preview("EditFile", file_path="f", search="z", replace="c")
    with pytest.raises(GadgetError, match="content"):
        preview("WriteFile", file_path="f")
    with pytest.raises(GadgetError, match="outside"):
        preview("WriteFile", file_path="../f", content="x")
    assert sorted(path.name for path in root.iterdir()) == ["f", "image"]
    assert (root / "f").read_text() == "a\nb\n"


SAMPLES = {
    "cp1251": "// Общая стоимость товаров в корзине покупателя\n",
    "koi8-r": "// Общая стоимость товаров в корзине покупателя\n",
    "cp1250": "// Celková cena všech položek v košíku, včetně daně\n",
    "cp1253": "// Το συνολικό κόστος των προϊόντων στο καλάθι\n",  # noqa: RUF001
    "cp1254": "// Sepetteki ürünlerin toplam fiyatı, değişiklik ve işlem\n",  # noqa: RUF001
}


@pytest.mark.parametrize("codec", SAMPLES)
async def test_a_code_page_is_read_named_and_kept(workspace, root, codec):
    text = SAMPLES[codec] * 5
    (root / "f").write_bytes(f"{text}x\n".encode(codec))
    assert "not utf-8" in workspace.read_file("f").splitlines()[-1]
    read = workspace.read_file("f", encoding=codec)
    assert workspace.search_files(text[3:12]).startswith(f"f:1:{SAMPLES[codec]}")
    assert read == f"{text}x\n\n[Encoding: {codec}]"
    await workspace.write_file("f", read.replace("x\n", "x = 1\n"))
    await workspace.edit_file("f", "x = 1\n", SAMPLES[codec])
    assert (root / "f").read_bytes() == SAMPLES[codec].encode(codec) * 6


@pytest.mark.parametrize("text", [TEXT, SAMPLES["cp1251"], "ok ✅\n", "買い物\n" * 3_000], ids=len)
@pytest.mark.parametrize("stray", [b"\xa3 5\n", b"it\x92s\n", b"\xe2\x80\n"])
async def test_a_stray_byte_leaves_a_file_utf_8_and_is_never_lost(workspace, root, text, stray):
    async def edit(search, replace):
        return await workspace.edit_file.invoke({"file_path": "f", "search": search, "replace": replace})

    (root / "f").write_bytes(before := text.encode() + stray + b"season = 1\n")
    read = workspace.read_file("f")
    assert read.startswith(text)
    assert "encoding=utf-8" in read.splitlines()[-1]
    assert workspace.search_files(text[:4].strip()).startswith(f"f:1:{text.splitlines()[0]}")
    assert "lost" in (await workspace.write_file.invoke({"file_path": "f", "content": f"x{read}"})).error
    assert (await edit("season = 1", "season = 2")).status == "ok"
    assert "not utf-8" in (await edit("season = 2", "season = été")).error
    workspace.read_file("f", encoding="utf-8")
    assert (await edit("season = 2", "season = été")).status == "ok"
    await edit(stray.decode(errors="replace"), "")
    assert (root / "f").read_bytes() == before.replace(b"= 1", "= été".encode())


async def test_half_of_a_wide_character_is_not_edited_as_ascii(workspace, root):
    (root / "f").write_bytes(before := "表示 = a\\b\n".encode("cp932"))  # 表 ends in a backslash's byte.
    edit = {"file_path": "f", "search": "\\", "replace": "/", "replace_all": True}
    assert "cp932" in (await workspace.edit_file.invoke(edit)).error
    assert (root / "f").read_bytes() == before


async def test_a_file_with_hard_links_is_left_whole(workspace, root):
    (root / "f").write_text("old")
    os.link(root / "f", root / "other")
    for gadget, more in (
        (workspace.write_file, {"content": "new"}),
        (workspace.edit_file, {"search": "old", "replace": "new"}),
    ):
        assert "2 hard links" in (await gadget.invoke({"file_path": "f", **more})).error
    assert (root / "f").samefile(root / "other")
    assert (root / "f").read_text() == "old"


async def test_a_named_encoding_holds_for_edits_until_the_file_is_converted(workspace, root):
    (root / "f").write_bytes("a = 'да'\n".encode("mac-cyrillic"))
    assert workspace.read_file("f", encoding="MacCyrillic") == "a = 'да'\n\n[Encoding: mac-cyrillic]"
    await workspace.edit_file("f", "да", "нет")
    assert (root / "f").read_bytes() == "a = 'нет'\n".encode("mac-cyrillic")
    for codec in ("utf-8", "utf-16"):
        (root / "f").write_bytes("a = 'нет'\n".encode(codec))
        await workspace.edit_file("f", "нет", "да")
        assert (root / "f").read_bytes() == "a = 'да'\n".encode(codec)


async def test_letters_that_a_wrong_encoding_hid_are_not_written_over(workspace, root):
    (root / "f").write_bytes(TEXT.encode("cp1252"))
    read = workspace.read_file("f", encoding="utf-8")
    assert "lost" in (await workspace.write_file.invoke({"file_path": "f", "content": read + "x"})).error
    await workspace.write_file("f", TEXT)
    assert (root / "f").read_bytes() == TEXT.encode()


@pytest.mark.parametrize("encoding", ["klingon", "hex", "idna", "a\0"])
async def test_an_unknown_encoding_is_refused(workspace, root, encoding):
    (root / "f").write_text("a")
    assert "no encoding" in (await workspace.read_file.invoke({"file_path": "f", "encoding": encoding})).error


@pytest.mark.parametrize("text", [TEXT, "é\r\nb\r\n", "é\rb", "é\r\nb\nc\r\r\nd\re", "", "\ufeff\ufeffé\r\n"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
async def test_writing_back_what_was_read_changes_no_byte(workspace, root, codec, text):
    (root / "f").write_bytes(data := text.encode(codec, "ignore"))
    await workspace.write_file("f", workspace.read_file("f"))
    assert (root / "f").read_bytes() == data


@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\nx\nb", b"\xef\xbb\xbfa\r\nx\r\nb"),
        (b"a\r\nb\nc\r\n", "b\nx\nc\n", b"b\nx\r\nc\r\n"),
        (b"a\rb\r", "a\nx\n", b"a\rx\r"),
        (b"a\nb\n", "a\r\nb\r\n", b"a\r\nb\r\n"),
        (bytes(range(256)), "é\n", "é\n".encode()),
    ],
)
async def test_new_text_takes_the_files_form(workspace, root, before, content, after):
    (root / "f").write_bytes(before)
    await workspace.write_file("f", content)
    assert (root / "f").read_bytes() == after


async def test_one_page_is_not_written_back_as_the_whole(root):
    (root / "f").write_text("line\n" * 9)
    workspace = Workspace(root, page_size=10)
    page = workspace.read_file("f")
    assert page == "line\nline\n[Lines 1-2 of 9 shown. Read on with start_line=3.]"
    assert (
        "rest would be lost" in (await workspace.write_file.invoke({"file_path": "f", "content": page})).error
    )


async def test_pictures_and_pdfs_come_back_as_such(workspace, root):
    png, pdf = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"%PDF-1.4\n%%EOF\n"
    for name, data in {"p": png, "d.pdf": pdf, "t": b"GIF8 and %PDF-", "big": png + bytes(4_000_000)}.items():
        (root / name).write_bytes(data)
    assert (await workspace.read_file.invoke({"file_path": "p"})).attachments == (Image.from_bytes(png),)
    assert workspace.read_file("d.pdf") == Document.from_bytes(pdf, "d.pdf")
    assert workspace.read_file("t") == "GIF8 and %PDF-"
    assert "Scale it down" in (await workspace.read_file.invoke({"file_path": "big"})).error


@pytest.mark.parametrize(
    ("name", "before", "parameters"),
    [
        ("WriteFile", None, {"content": "new"}),
        ("WriteFile", "old a", {"content": "new"}),
        ("EditFile", "old a", {"search": "old", "replace": "new"}),
    ],
)
async def test_a_file_that_changed_after_its_preview_is_kept(workspace, root, name, before, parameters):
    call = GadgetCall(name, {"filePath": "f", **parameters}, "call")
    if before:
        (root / "f").write_text(before)
    workspace.preview(call)
    (root / "f").write_text("old b")
    assert "after its diff was shown" in (await getattr(workspace, name).invoke(call.parameters)).error
    assert (root / "f").read_text() == "old b"
    assert "-old b" in workspace.preview(call)
    (root / "f").write_text("old b")  # Saved again, unchanged.
    assert (await getattr(workspace, name).invoke(call.parameters)).status == "ok"


async def test_calls_that_were_previewed_together_all_run(workspace, root):
    (root / "f").write_text("a b")
    edits = [{"file_path": "f", "search": old, "replace": old.upper()} for old in "ab"]
    for edit in edits:
        workspace.preview(GadgetCall("EditFile", edit, "call"))
    for edit in edits:
        await workspace.edit_file.invoke(edit)
    assert (root / "f").read_text() == "A B"


async def test_a_write_waits_for_another_writer_and_keeps_its_edit(workspace, root, slow_disk):
    (root / "f").write_text("a b")
    status = (root / "f").stat()
    fcntl.flock(other := os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
    slow_disk.done.set()
    task = asyncio.create_task(workspace.edit_file.invoke({"file_path": "f", "search": "a", "replace": "A"}))
    await asyncio.to_thread(slow_disk.busy.wait)
    assert not (await asyncio.wait([task], timeout=0.1))[0]
    (root / "f").write_text("a B")
    os.utime(root / "f", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.close(other)
    assert "changed it meanwhile" in (await task).error
    assert (root / "f").read_text() == "a B"


@pytest.mark.parametrize("unnamed", [True, False])
async def test_a_file_has_no_name_while_it_is_filled(workspace, root, slow_disk, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)  # As an old kernel takes it.
    task = asyncio.create_task(workspace.write_file("f", "new"))
    await asyncio.to_thread(slow_disk.busy.wait)
    assert len(list(root.iterdir())) == (0 if unnamed and sys.platform == "linux" else 1)
    slow_disk.done.set()
    await task
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("f", "new")]
