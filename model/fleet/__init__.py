"""What a node, a GPU, a team and a job are in the exporters' labels, and queries that follow from that."""
