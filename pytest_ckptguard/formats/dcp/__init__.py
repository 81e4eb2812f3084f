"""The folders that ``torch.distributed.checkpoint`` writes."""

from pytest_ckptguard.formats.dcp.container import DcpContainer
from pytest_ckptguard.formats.dcp.rules import RULES


class Dcp(DcpContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
