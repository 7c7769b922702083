"""The HTTP application."""

from fastapi import FastAPI

from jax_engine.serve.service import Service


def make_app(service: Service) -> FastAPI:
    return FastAPI()
