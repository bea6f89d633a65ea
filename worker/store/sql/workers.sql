-- name: workflow_publish
insert into worker.workflows (name, version, graph) values (%(name)s, %(version)s, %(graph)s::jsonb)
on conflict (name, version) do update set graph = excluded.graph, published_at = now();

-- name: catalogue_is_published
select not exists (
    select * from unnest(%(workflows)s::text[], %(versions)s::integer[]) except select name, version from worker.workflows)
    and not exists (select unnest(%(limits)s::text[]) except select name from worker.limits);

-- name: worker_lock_key
-- Of the session lock that shows that worker w is connected. PostgreSQL frees it as soon as the process dies.
'worker.workers'::regclass::integer, hashtext(w.name)

-- name: worker_lock
-- Shared, because a connection that the worker gave up on may still hold it. With the keepalives, the server also
-- notices a machine that has vanished.
select pg_advisory_lock_shared({worker_lock_key}), set_config('tcp_keepalives_idle', '10', false),
    set_config('tcp_keepalives_interval', '5', false), set_config('tcp_keepalives_count', '3', false)
from (select %(name)s::text as name) w;

-- name: worker_is_connected
-- Null if its lock says nothing: it takes none behind a pooler, and a restart or a failover frees every lock.
case when w.locked_on = pg_postmaster_start_time() then not pg_try_advisory_xact_lock({worker_lock_key}) end

-- name: worker_register
insert into worker.workers (name, code_version, concurrency, serves, lease, expires_at)
values (%(name)s, %(code_version)s, %(concurrency)s, %(serves)s::jsonb, %(lease)s::float8,
    now() + make_interval(secs => %(lease)s::float8));

-- name: worker_renew
-- Renews this worker's lease, and shortens that of any other whose connection is gone. Says whether it did each.
-- Noticing a restore ends every lease.
with renewed as (
    update worker.workers
    set expires_at = now() + make_interval(secs => lease), serves = case when %(draining)s then '{}' else serves end,
        locked_on = case when %(locked)s then pg_postmaster_start_time() end, still_running = %(still_running)s::bigint[]
    where name = %(name)s::text and ended_at is null and (select noticed is not true from worker.notice_restore())
    returning 1
), shortened as (
    update worker.workers set expires_at = clock_timestamp() + make_interval(secs => %(reconnect)s::float8)
    where %(judge_others)s and name in (
        select w.name from worker.workers w
        where case when w.ended_at is null and w.name <> %(name)s::text
            and w.expires_at > now() + make_interval(secs => %(reconnect)s::float8) then not {worker_is_connected} end
        for no key update skip locked)
    returning 1
)
select exists (select from renewed), exists (select from shortened);

-- name: worker_end
update worker.workers set ended_at = now() where name = %(name)s and ended_at is null;

-- name: worker_touch
update worker.workers set concurrency = concurrency where name = %(name)s::text returning true;

-- name: worker_jobs
select id, token from worker.jobs where status = 'running' and worker = %(name)s::text;

-- name: database_is_writable
select pg_current_xact_id() is not null;

-- name: worker_is_alive
exists (select from worker.workers w where w.name = j.worker and w.ended_at is null)

-- name: workers_expire
-- Ending the lease comes first, and its row lock decides between a late renewal and a rescue. A server that has just
-- started gives every worker a moment to come back.
-- A worker that is still connected is stalled, not dead. If it runs a job that was lost before, that job may be the
-- cause, as with a native call that holds the GIL. It then gets three more leases, so that the call can finish.
update worker.workers set ended_at = now()
where name in (
    select w.name from worker.workers w
    where case when w.ended_at is null and w.expires_at < now() and w.name <> %(name)s::text
            and pg_postmaster_start_time() < now() - make_interval(secs => %(grace)s::float8)
        then (w.expires_at + make_interval(secs => 3 * w.lease) > now() and {worker_is_connected} and exists (
            select from worker.jobs j where j.status = 'running' and j.worker = w.name and j.losses > 0)) is not true end
    for no key update skip locked)
returning name;

-- name: workers_forget
delete from worker.workers where name in (
    select name from worker.workers where ended_at < now() - interval '1 hour' for update skip locked);

-- name: jobs_lost
-- A worker that serves the workflow goes first, since only it has the hooks that tell someone.
-- Locking a row that has just changed rechecks its own columns only, so the token shows whether it has a new worker.
select j.id, j.token, {state_size} from (
    select j.id, j.token from worker.jobs j
    where j.status = 'running' and not {worker_is_alive} and j.id {is_not_refused}
        and (j.workflow = any(%(workflows)s::text[]) or not exists (
            select from worker.workers w where w.ended_at is null and w.serves ? j.workflow))
    offset 0
) lost
cross join lateral (
    select * from worker.jobs j where j.id = lost.id and j.token = lost.token for no key update skip locked) j
limit %(count)s::integer;

-- name: doubt_is_orphaned
j.doubt is not null and j.stopped_at is null
    and not exists (select from worker.workers w where w.name = j.doubt ->> 'worker' and w.ended_at is null)
    and case when j.doubt ? 'restore' then not worker.may_still_run(j.id) else true end

-- name: doubts_orphaned
select j.id from worker.jobs j where {doubt_is_orphaned} and j.id {is_not_refused}
limit %(count)s::integer for no key update skip locked;

-- name: doubts_stop
-- The code of a doubted attempt counts as stopped once its worker is gone.
update worker.jobs set stopped_at = now(), run_at = least(run_at, case when run_at is not null then now() end)
where id = any(array(
    select j.id from worker.jobs j where j.id = any(%(ids)s::bigint[]) and {doubt_is_orphaned}
    for no key update skip locked));

-- name: job_is_parked
-- Scheduled or waiting, spelt as only the index jobs_timers spells it: stale statistics would make others look as good.
status between 'scheduled' and 'waiting' and status <> 'running'

-- name: workers_with_jobs
-- One probe of the index for each, however many jobs it holds. Backwards, the newest entry comes before the dead ones.
with recursive holder (worker) as (
    (select worker from worker.jobs where status = 'running' order by worker desc limit 1)
    union all
    select j.worker from holder cross join lateral (
        select worker from worker.jobs where status = 'running' and worker < holder.worker order by worker desc limit 1) j
)
select worker from holder;

-- name: job_can_expire
-- A deadline waits for a once step that is under way or in doubt.
j.expires_at is not null and j.status < 'succeeded' and j.doubt is null and (j.started_at is null or j.once is null)

-- name: deadlines_adopt
-- For jobs that were enqueued by name before any graph was published.
update worker.jobs set expires_at = worker.expiry(%(deadline)s::jsonb, run_at)
where id = any(array(
    select id from worker.jobs
    where (status = 'queued' or status = 'scheduled') and workflow = %(workflow)s::text and version = 0 and expires_at is null
    for no key update skip locked));

-- name: deadlines_passed
select id from (
    select j.id, sum(j.size) over (rows unbounded preceding) - j.size as bytes_before
    from unnest(%(workflows)s::text[]) as served (workflow) cross join lateral (
        select j.id, {state_size} as size from worker.jobs j
        where j.workflow = served.workflow and {job_can_expire} and j.expires_at <= now() and j.id {is_not_refused}
        order by j.expires_at limit %(count)s::integer for no key update skip locked) j
    limit %(count)s::integer
) due
where bytes_before < %(bytes)s::bigint;

-- name: deadlines_lock
select j.id from unnest(%(ids)s::bigint[]) as due (id) cross join lateral (
    select j.* from worker.jobs j where j.id = due.id offset 0 for no key update skip locked) j
where {job_can_expire} and j.expires_at <= now();

-- name: upkeep_due
-- The fields of runtime.upkeep.sweep.Due. One statement says what needs doing, so that an idle worker needs no other.
-- With min() in place of "limit 1", a plan made while the table was small would read every timer.
select (select run_at from worker.jobs where {job_is_parked} and run_at is not null order by run_at limit 1) <= now(),
    extract(epoch from least(
        (select run_at from worker.jobs where {job_is_parked} and run_at > now() order by run_at limit 1),
        (select min(next_at) from worker.schedules where next_at > now()), now() + interval '1 hour') - now())::float8,
    (select extract(epoch from min(j.expires_at) - now())::float8
     from unnest(%(workflows)s::text[]) as served (workflow) cross join lateral (
         select j.expires_at from worker.jobs j where j.workflow = served.workflow and {job_can_expire}
         order by j.expires_at limit 1) j),
    exists (select from worker.workers where ended_at is null and expires_at < now())
        or exists (select from ({workers_with_jobs}) j where not {worker_is_alive}),
    exists (select from worker.jobs j where {doubt_is_orphaned}),
    exists (select from worker.restores r
            where case when r.verdict is not null then exists (select from worker.jobs j where {job_awaits_verdict}) end),
    exists (select from worker.jobs where unreported),
    (select true from worker.jobs where status = 'queued' order by workflow, version, lane limit 1) is not null,
    (select true from worker.jobs where limit_name is not null order by workflow, version, lane, limit_name limit 1)
        is not null,
    array(select name from unnest(%(workflows)s::text[]) as served (name)
          where (select true from worker.serial_places p where p.workflow = served.name limit 1)
              or (select true from worker.serial_checks c where c.workflow = served.name limit 1)),
    (select coalesce(json_agg(s), '[]')::text from worker.schedules s where s.workflow = any(%(workflows)s::text[])),
    now();

-- name: timers_due
select id from worker.jobs where {job_is_parked} and run_at <= now() and id {is_not_refused}
order by run_at limit %(count)s::integer
for no key update skip locked;

-- name: timers_fire
update worker.jobs set status = 'queued', updated_at = now()
where id = any(array(
    select j.id from unnest(%(ids)s::bigint[]) as due (id) cross join lateral (
        select j.* from worker.jobs j where j.id = due.id for no key update skip locked) j
    where j.status in ('scheduled', 'waiting') and j.run_at <= now()));

-- name: children_unreported
select id from worker.jobs where unreported and id > %(after)s::bigint and id {is_not_refused}
order by id limit %(count)s::integer;

-- name: parents_wake
-- Some parents cannot be looked at now: a locked one, and one that a worker is preparing, which may be about to wait on
-- an older count of its children. One child of each such parent stays unreported, as a reminder.
with child as materialized (
    select c.* from unnest(%(ids)s::bigint[]) as due (id) cross join lateral (
        select id, parent_id, unreported from worker.jobs where id = due.id for no key update skip locked) c
    where c.unreported
), parent as materialized (
    select c.parent_id, c.reminder, p.* from (select parent_id, min(id) as reminder from child group by 1) c
    left join lateral (
        select id, status, started_at, step_number, memory from worker.jobs where id = c.parent_id
        for no key update skip locked
    ) p on true
), reported as (
    update worker.jobs j set unreported = false
    where j.id = any(array(
        select id from child
        except
        select p.reminder from parent p
        where case when p.id is null then exists (select from worker.jobs j where j.id = p.parent_id)
            else p.status = 'running' and p.started_at is null end))
)
update worker.jobs j set status = 'queued', run_at = now(), updated_at = now() from parent p
where j.id = p.id and p.status = 'waiting' and worker.awaits_children(p.memory, p.step_number)
    and not exists (
        select from worker.jobs c
        where c.parent_id = p.id and c.parent_seq = (p.memory -> 'children' ->> 'seq')::integer and c.status < 'succeeded')
returning j.id;

-- name: children_count
select case when status = 'cancelled' and doubt is not null then 'doubted' else status::text end, count(*)
from worker.jobs
where parent_id = %(job_id)s::bigint and parent_seq = %(seq)s::integer and salt is not null group by 1;

-- name: children_results
select id, status::text, version, error, case when salt is not null then worker.whole_state(id, state)::text end
from worker.jobs
where parent_id = %(job_id)s::bigint and parent_seq = %(seq)s::integer and workflow = %(workflow)s::text order by id;

-- name: attempt_is_recorded
select exists (
    select from worker.job_events
    where job_id = %(id)s::bigint and seq > %(seq)s::integer and started_at = %(started_at)s::timestamptz
        and kind = any(%(kinds)s::text[]));

-- name: work_remains
-- Whether a job that this worker serves is running anywhere, or is due within ten seconds.
with lane as materialized (
    select l.* from jsonb_to_recordset(%(lanes)s::jsonb) as l (workflow text, version integer, lane text, step text)
    where not exists (select from worker.paused_steps p
                      where worker.pause_covers(p.workflow, p.step_id, l.workflow, l.step))
)
select exists (select from worker.jobs j where j.status = 'running' and j.workflow = any(%(workflows)s::text[]))
    or exists (select from lane l cross join lateral (
        select from worker.jobs j
        where j.status = 'queued' and j.workflow = l.workflow and j.version = l.version and j.lane = l.lane limit 1) q)
    or exists (select from worker.jobs j
               where {job_is_parked} and j.run_at < now() + interval '10 seconds'
                   and (j.workflow, j.version, j.lane) in (select workflow, version, lane from lane))
    or exists (select from worker.jobs j where j.workflow = any(%(workflows)s::text[]) and {job_can_expire}
                   and j.expires_at < now() + interval '10 seconds')
    or exists (select from worker.jobs where unreported) or {serial_work_remains};

-- name: schedule_is_declared
-- Whether a live worker may have schedule s in its code, just as it is stored. Workers of 0.1 do not say which they have.
exists (
    select from worker.workers w
    where w.ended_at is null and w.expires_at > now() and w.serves ? s.workflow
        and coalesce(w.serves -> s.workflow -> 'schedules' @> jsonb_build_object(
            s.name, jsonb_build_object('cron', s.cron, 'timezone', s.timezone, 'missed', s.missed)), true))

-- name: schedule_publish
-- During a deploy, two releases may differ. A worker that starts has its way. One that is running waits until no live
-- worker has the stored schedule.
insert into worker.schedules as s (workflow, name, cron, timezone, missed, next_at)
values (%(workflow)s, %(name)s, %(cron)s, %(timezone)s, %(missed)s, %(next_at)s)
on conflict (workflow, name) do update
set cron = excluded.cron, timezone = excluded.timezone, missed = excluded.missed,
    next_at = case when (s.cron, s.timezone) = (excluded.cron, excluded.timezone) then s.next_at else excluded.next_at end
where %(starting)s or not {schedule_is_declared};

-- name: schedules_retire
-- A worker of an older version leaves a newer one's schedules alone, even if none of the newer workers is up.
delete from worker.schedules s
where s.workflow = %(workflow)s and s.name <> all(%(names)s::text[]) and not {schedule_is_declared}
    and not exists (select from worker.workflows w where w.name = s.workflow and w.version > %(version)s
        and w.introduced_at is distinct from w.published_at);

-- name: schedule_lock
select next_at, now() from worker.schedules
where workflow = %(workflow)s and name = %(name)s and next_at <= now()
    and (cron, timezone, missed) = (%(cron)s::text, %(timezone)s::text, %(missed)s::text)
for no key update skip locked;

-- name: schedule_advance
update worker.schedules set next_at = %(next_at)s, error = %(error)s::text where workflow = %(workflow)s and name = %(name)s;

-- name: clock_now
select clock_timestamp();
