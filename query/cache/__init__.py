"""The result cache, which lets a refresh evaluate only its new steps."""
