"""MkDocs hooks: the API pages, the notebooks as pages, and links to files outside `docs/`."""

import json
import logging
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"(?<=\]\()\.\./[^)#]+")
API_MARKER = re.compile(r"<!-- api: (.*) -->")
EMPTY_ENTRY = re.compile(
    r'id="([^"]+)" class="doc doc-heading"(?:(?!doc-contents).)*doc-contents[^>]*>\s*</div>',
    re.DOTALL,
)
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


def on_files(files, config):
    pages = files.documentation_pages()
    paths = {
        in_repository(link, page) for page in pages for link in LINK.findall(page.content_string)
    }
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        page = f"notebooks/{notebook.stem}.md"
        files.append(File.generated(config, page, content=notebook_page(notebook)))
        paths.add(f"notebooks/{notebook.name}")
    for path in sorted(paths):
        if not path.startswith("docs/") and (ROOT / path).is_file():
            files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("notebooks/"):
        return markdown

    def on_site(link):
        path = in_repository(link[0], page.file).removeprefix("docs/").replace(".ipynb", ".md")
        return posixpath.relpath(path, posixpath.dirname(page.file.src_uri) or ".")

    markdown = LINK.sub(on_site, markdown)
    return API_MARKER.sub(lambda marker: api_entries(marker[1].split()), markdown)


def on_page_content(html, **_):
    for name in EMPTY_ENTRY.findall(html):
        logging.getLogger("mkdocs").warning(f"{name} is public, and has no docstring.")


def in_repository(link, page):
    """The path from the repository's root of a link on a page."""
    return posixpath.normpath(posixpath.join("docs", posixpath.dirname(page.src_uri), link))


def pinned_names():
    """From the pin: each name's members, what each second name stands for, and what is called."""
    members, others, called = {}, {}, set()
    for line in (ROOT / "tests" / "public_api.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("lengthwise "):  # a command's flag
            continue
        name, *relation = line.partition("(")[0].split()
        owner, _, member = name.rpartition(".")
        if "(" in line:
            called.add(name)
        if relation:
            others[name] = relation
        elif owner not in members:
            members[name] = []
        elif member != "ignores_padding":  # its page says it once for all layers
            members[owner].append(member)
    return members, others, called


def api_entries(modules):
    """The directives that document the public names of these modules."""
    members, others, called = pinned_names()
    blocks = []
    for name in members:
        if name.rpartition(".")[0] in modules:
            options = {"members": members[name] or False, "toc_label": name.rpartition(".")[2]}
            options["merge_init_into_class"] = name in called
            blocks.append(f"::: {name}\n    options: {json.dumps(options)}")
    rows = [
        f"| `{name}` | {relation} [`{first}`][{first}] |"
        for name, (relation, first) in others.items()
        if name.rpartition(".")[0] in modules
    ]
    if rows:
        blocks.append("\n".join(["## Other names", "", "| name | meaning |", "|---|---|", *rows]))
    return "\n\n".join(blocks)


def notebook_page(path):
    """A notebook and its stored outputs, as Markdown."""
    blocks = []
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            blocks.append(source.replace("](../docs/", "](../").replace(".ipynb)", ".md)"))
        else:
            blocks += [f"````python\n{source}\n````", *map(shown, cell["outputs"])]
    return "\n\n".join([*blocks, f"[Download this notebook]({path.name})"])


def shown(output):
    data = output.get("data", {"text/plain": output.get("text", "")})
    if "image/png" in data:
        return f'<img alt="A plot" src="data:image/png;base64,{"".join(data["image/png"])}">'
    if "text/html" in data:
        return f'<div class="output">{"".join(data["text/html"])}</div>'
    return f"````text\n{COLOUR_CODE.sub('', ''.join(data['text/plain'])).rstrip()}\n````"
