"""The worst case of a fitted model: exact where a closed form exists, else a lower bound."""
