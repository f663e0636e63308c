"""Faster ways to compute what a transformers model computes, each tried before it is trusted."""
