"""The alerts and the dashboard, as promtool reads them. test_pod.py compares their metrics with a live server's."""

import json
import shutil
from pathlib import Path

import yaml

from deploy.queries import chart_queries
from deploy.tools import find, run

CASES = Path(__file__).with_name("alert_cases.yaml")


def test_each_alert_fires_when_it_should_and_not_before(clients, every_option, tmp_path):
    rules = find(clients.render(every_option), "PrometheusRule")["spec"]
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))
    assert "SUCCESS" in run("promtool", "check", "rules", tmp_path / "rules.yaml")
    assert "SUCCESS" in run("promtool", "test", "rules", shutil.copy(CASES, tmp_path))
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    alerts = {rule["alert"] for group in rules["groups"] for rule in group["rules"]}
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == alerts


def test_every_query_parses(clients, every_option, tmp_path):
    queries = chart_queries(clients.render(every_option))
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    assert f"SUCCESS: {len(queries)} rules" in run("promtool", "check", "rules", tmp_path / "rules.yaml")
