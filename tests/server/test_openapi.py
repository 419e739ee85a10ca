"""schemathesis, seeded, against the server's own OpenAPI document. UNMASK_EXAMPLES makes the search longer."""

import os
import subprocess
import sys

from tests.support.operating import in_process

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_request_gets_a_server_error_or_a_reply_that_the_document_does_not_describe(open_runtime, tmp_path):
    examples = os.environ.get("UNMASK_EXAMPLES")
    options = ["--phases", "coverage,fuzzing" if examples else "fuzzing", "--max-examples", examples or "10"]
    options += ["--checks", CHECKS, "--seed", "1", "--suppress-health-check", "all"]
    options += ["--no-shrink", "--request-timeout", "120"]
    with in_process(open_runtime(threads=1, context=128)) as http:
        argv = [sys.executable, "-m", "schemathesis.cli", "run", f"{http.base_url}/openapi.json", *options]
        run = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
        print(run.stdout, run.stderr)
        assert run.returncode == 0
        assert "vllm:request_success_total{" in http.get("/metrics").text, "no request reached the engine"
