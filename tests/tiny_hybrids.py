"""Recipes for tiny models with recurrent layers."""

VARIANTS = {}
