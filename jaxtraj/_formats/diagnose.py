"""What a file is, when it is not the data that its name promises."""

import re


def wrong_content(head: bytes) -> str | None:
    """The cause and remedy, if a file's first bytes show a known accident."""
    if not head:
        return "the file is empty (0 bytes). Record or download it again."
    if head.startswith(b"version https://git-lfs"):
        return (
            "this is a Git LFS pointer, not the data. Run `git lfs install && git lfs pull` "
            "in its repository."
        )
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|\?xml)", head, re.IGNORECASE):
        return (
            "this is a web page (HTML), probably an error or login page saved in place of the "
            "data. Download it again from its direct link."
        )
    return None
