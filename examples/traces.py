"""Trace a run, and print when each span began and ended. A call's span can overlap its reply's.

pip install ".[otel]" opentelemetry-sdk
python examples/traces.py
"""

import time

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from midstream import Agent
from midstream.integrations.otel import Tracing


def stock_level(item: str) -> int:
    """How many of an item are in the warehouse."""
    time.sleep(0.1)
    return 7 * len(item)


exporter = InMemorySpanExporter()  # in production, an OTLP exporter behind a BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

agent = Agent(gadgets=[stock_level], hooks=[Tracing("warehouse")])
print(agent.run("How many bolts and how many washers are in stock?").wait().text)

spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
for span in spans:
    start, end = ((moment - spans[0].start_time) / 1e6 for moment in (span.start_time, span.end_time))
    print(f"{start:7.0f} to {end:7.0f} ms  {span.name}")
