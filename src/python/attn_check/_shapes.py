"""From the library's four axes (batch, head, row, column) to the shapes that Python kernels take.

Each step is Python source, to be put after a tensor's name, since standalone scripts take the same steps.
"""

from dataclasses import dataclass

from ._tables import TENSORS

_BY_AXES = {
    "pairs": "",
    "per_entry_and_head": "[:, :, 0, 0]",
    "per_head": "[0, :, 0, 0]",
    "per_entry_and_kv_head": "[:, :, 0, 0]",
    "list": "[0, 0, 0]",
    "per_entry_and_page": "[:, 0, 0]",
}
_TO_LAYOUT = {"bhsd": "", "bshd": ".transpose(1, 2)", "thd": ".squeeze(0).transpose(0, 1)"}
FROM_LAYOUT = {"bhsd": "", "bshd": ".transpose(1, 2)", "thd": ".transpose(0, 1).unsqueeze(0)"}


@dataclass(frozen=True)
class Layouts:
    """The order of axes on the side of the queries, and on that of the keys."""

    queries: str
    keys: str

    @staticmethod
    def of(layout: str, packed_queries: bool, packed_keys: bool, paged: bool) -> "Layouts":
        unpacked_keys = "bshd" if layout == "thd" and (paged or packed_queries) else layout
        return Layouts("thd" if packed_queries else layout, "thd" if packed_keys else unpacked_keys)

    def of_tensor(self, name: str) -> str:
        return self.keys if name in ("k", "v", "kv", "dk", "dv") else self.queries

    def step(self, name: str) -> str:
        if name == "lse":
            return "[0, :, :, 0]" if self.queries == "thd" else "[..., 0]"
        return _BY_AXES.get(TENSORS[name].axes, _TO_LAYOUT[self.of_tensor(name)])
