"""Links between the pages, and from them to files, lead somewhere."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, anchors, inline
from tests.support.tools import REPOSITORY


def leads_somewhere(page, link):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = ((REPOSITORY / page).parent / unquote(address.path)).resolve() if address.path else REPOSITORY / page
    if target.suffix == ".md" and target.exists() and address.fragment:
        return unquote(address.fragment) in anchors(target.relative_to(REPOSITORY).as_posix())
    return target.exists()


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    links = [each.attrs["href"] for each in inline(page, "link_open")]
    links += [each.attrs["src"] for each in inline(page, "image")]
    assert [link for link in links if not leads_somewhere(page, link)] == []
