"""The labels by which nodes can be grouped, such as a rack: the scraper's, and Kubernetes's."""

import numpy as np

from promlake.model.fleet import definition
from promlake.model.labels import METRIC_NAME, LabelColumn, LabelTable
from promlake.query.engine.labelsets import group
from promlake.query.sql.source.fleet.naming import find, gpus_of, keys_of

NODE = ("cluster", "node")
NODE_LABELS = "kube_node_labels"

_KUBERNETES_PREFIX = "label_"
_MOST_LABELS = 50
_NOT_OF_NODES = {
    *(METRIC_NAME, *definition.NODE_LABELS, *definition.CARD_LABELS, definition.SLICE_LABEL, "GPU_I_PROFILE"),
    *(label for form in definition.HOLDER_FORMS for label in (form.team_label, form.pod_label)),
    *("container", "exported_container", "device", "pci_bus_id"),
}


def labels_of_nodes(
    series: LabelTable, shares: LabelTable, nodes: LabelTable, kubernetes: LabelTable
) -> dict[str, LabelColumn]:
    """`shares` names the `series` of utilisation. Labels that make no groups are left out."""
    keys = keys_of(nodes, NODE)
    own, theirs = (find(keys, keys_of(names, NODE)) for names in (shares, gpus_of(kubernetes)))
    columns = {name: series.column(name).take(own) for name in series.names if name not in _NOT_OF_NODES}
    for name in kubernetes.names:
        if name.startswith(_KUBERNETES_PREFIX):
            column = kubernetes.column(name)
            columns[name] = LabelColumn(np.append(column.codes, np.int32(0))[theirs], column.values)
    table = LabelTable.from_columns(len(nodes), columns)
    useful = [name for name in table.names if 1 < group(table, [name]).size < len(nodes)]
    return {name: columns[name] for name in useful[:_MOST_LABELS]}
