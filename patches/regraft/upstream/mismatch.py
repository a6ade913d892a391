"""Tell the user, in one message, what is off because an installed package is not one that was validated."""

from collections.abc import Iterable
from importlib import metadata

from regraft.core import caps, notices


def announce(package: str, patches: Iterable[str] = (), optimizations: Iterable[str] = ()) -> None:
    """Name those that no earlier message named. Upstream's own names are left to `report()`."""
    refused, off = (
        [name for name in names if name not in notices.announced] for names in (patches, optimizations)
    )
    if not refused and not off:
        return
    losses = [f"the patch{'es' * (len(refused) > 1)} {', '.join(refused)}"] if refused else []
    notices.announce(
        f"the installed {package} {metadata.version(package)} has code that regraft has not validated, so "
        f"stock code runs in place of: {'; '.join([*losses, *off])}. Install a published, unedited release "
        f"within '{package}{caps.supported().get(package, '')}'. `regraft doctor` checks the installed "
        "versions, and regraft.report() names the code that differs"
    )
    notices.announced.update(refused, off)
