-- Each statement here reads a partial index or a bounded number of rows, so finished jobs do not slow it.

-- name: overview_queued
-- A lane is served if a live worker knows its version and its step.
select q.*, exists (
    select from worker.workers r
    where r.ended_at is null and r.expires_at > now() and r.serves ? q.workflow
        and (q.version = 0 or r.serves -> q.workflow -> 'versions' @> to_jsonb(q.version))
        and (q.step is null or r.serves -> q.workflow -> 'steps' ? q.step))
from (
    select workflow, version, nullif(lane, '') as step, count(*), min(run_at) from worker.jobs
    where status = 'queued' group by workflow, version, lane
) q
order by q.workflow, q.version, q.step;

-- name: overview_counts
select workflow, 'running', count(*) from worker.jobs where status = 'running' group by workflow
union all
select workflow, status::text, count(*) from worker.jobs
where status in ('scheduled', 'waiting', 'in_doubt', 'failed', 'cancelled') group by status, workflow;

-- name: overview_succeeded
select workflow, count(*) filter (where status = 'succeeded'), count(*), min(finished_at)
from (
    select workflow, status, finished_at from worker.jobs
    where finished_at > %(since)s::timestamptz order by finished_at desc limit %(most)s
) recent
group by workflow;

-- name: overview_workers
select w.name, w.code_version, w.concurrency, array(select jsonb_object_keys(w.serves) order by 1), w.started_at,
    w.expires_at, w.expires_at > now(),
    (select count(*) from worker.jobs j where j.status = 'running' and j.worker = w.name)
from worker.workers w where w.ended_at is null order by w.started_at;

-- name: overview_schedules
select workflow, name, cron, timezone, missed, next_at, error from worker.schedules order by workflow, name;

-- name: overview_doubted
select id, workflow, key, status::text, step_id, updated_at, count(*) over ()
from worker.jobs where doubt is not null and status in ('in_doubt', 'cancelled') order by id limit %(most)s;

-- name: overview_reasons
select id, reason, since, until from worker.unfinished where id = any(%(ids)s::bigint[]);

-- name: overview_relatives
select j.id, j.workflow, j.status::text, j.parent_id is not distinct from %(id)s::bigint
from worker.jobs j where j.parent_id = %(id)s::bigint or j.origin_id = %(id)s::bigint order by j.id;

-- name: overview_step_names
select distinct jsonb_array_elements_text(s.step -> 'names')
from worker.workflows w cross join jsonb_array_elements(w.graph -> 'steps') as s (step)
where coalesce(w.name = %(workflow)s::text, true) order by 1;
