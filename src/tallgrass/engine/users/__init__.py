"""What a user's own operation needs beyond ours: its values, its blocks and its plan."""
