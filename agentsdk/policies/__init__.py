"""Who answers a role: messages to ids and back."""
