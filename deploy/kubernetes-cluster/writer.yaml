# The writers' settings: see docs/settings.md. Rules run on the query nodes, which see all the data.
auth_file: /etc/promlake-auth/auth.yaml
# A new volume keeps 30 days, and remembers what you set. A shorter value deletes at once.
# retention: 90d
object_cache_size: 50GiB
# If the two replicas are an HA pair, to which every sender writes:
# writer_group: pair
