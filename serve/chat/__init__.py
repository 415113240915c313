"""Conversations with tools and reasoning: into a prompt through the template, and back out of the answer."""
