# promlake's own settings: see docs/settings.md.
auth_file: /etc/promlake-auth/auth.yaml
# A new volume keeps 30 days, and remembers what you set. A shorter value deletes at once.
# retention: 90d
fleet_rules: true
