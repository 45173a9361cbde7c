"""Q-ROU and its regularisers."""
