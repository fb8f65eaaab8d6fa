"""Reads OTLP requests from stdin, and prints their spans as a JSON list."""

import json
import sys

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def as_dict(attributes):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in attributes}


def describe(span, resource):
    return {
        "name": span.name,
        "kind": span.SpanKind.Name(span.kind),
        "trace": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parent": span.parent_span_id.hex(),
        "start": span.start_time_unix_nano,
        "end": span.end_time_unix_nano,
        "failed": span.status.code == span.status.STATUS_CODE_ERROR,
        "attributes": as_dict(span.attributes),
        "resource": as_dict(resource.attributes),
    }


# Messages that follow one another are read as one, with their lists joined.
groups = ExportTraceServiceRequest.FromString(sys.stdin.buffer.read()).resource_spans
spans = [describe(span, group.resource) for group in groups for scope in group.scope_spans for span in scope.spans]
print(json.dumps(sorted(spans, key=lambda span: span["start"])))
