"""Every PromQL query that the chart holds."""

import json

from deploy.tools import find


def chart_queries(objects):
    [dashboard] = find(objects, "ConfigMap", "web-smidgen-dashboard")["data"].values()
    panels = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    alerts = [rule["expr"] for group in find(objects, "PrometheusRule")["spec"]["groups"] for rule in group["rules"]]
    scaling = find(objects, "InferenceService", "web-hub")["spec"]["predictor"]["autoScaling"]["metrics"]
    queries = panels + alerts + [each["external"]["metric"]["query"] for each in scaling]
    return [query.replace("$__rate_interval", "1m") for query in queries]
