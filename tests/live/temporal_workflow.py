"""The workflow of the Temporal tests. It runs in the sandbox, and imports nothing of ours."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy


@workflow.defn
class RunFlow:
    def __init__(self):
        self.pending, self.decisions = [], {}

    @workflow.run
    async def run(self, flow: str, input: str, heartbeat_seconds: float) -> dict:
        request = {"input": input, "key": "job"} if flow == "stored" else {"input": input}
        while True:
            result = await workflow.execute_activity(
                flow,
                request,
                task_queue=workflow.info().workflow_id,
                start_to_close_timeout=timedelta(minutes=5),
                heartbeat_timeout=timedelta(seconds=heartbeat_seconds),
                retry_policy=RetryPolicy(initial_interval=timedelta(seconds=0.1)),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            if result["status"] == "completed":
                return result
            self.pending = result["pending"]
            await workflow.wait_condition(lambda: bool(self.decisions))
            request = {"snapshot": result["snapshot"], "decisions": self.decisions}
            self.pending, self.decisions = [], {}

    @workflow.signal
    def decide(self, call_id: str, approved: bool):
        self.decisions[call_id] = approved

    @workflow.query
    def waiting(self) -> list:
        return self.pending
