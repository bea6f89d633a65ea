-- name: job_is_held
-- As rules.restores.is_held, spelt so that the index jobs_doubted finds it.
j.doubt is not null and j.status::text = 'waiting'

-- name: job_awaits_verdict
-- Of the restore r. A late result shows that something was lost after all, so its job stays in doubt.
j.doubt is not null and j.doubt -> 'restore' = to_jsonb(r.number) and case r.verdict
    when 'lossy' then {job_is_held}
    when 'lossless' then j.status <> 'running' and j.memory -> 'visits' -> j.step_id -> j.visit::text -> 'late' is null
end

-- name: restores_awaiting
select j.id from worker.restores r cross join lateral (
    select j.id from worker.jobs j
    where {job_awaits_verdict} and j.id > %(after)s::bigint and j.id {is_not_refused}
    order by j.id limit %(count)s::integer) j
where r.verdict is not null order by j.id limit %(count)s::integer;

-- name: restores_lock
select j.id, r.verdict = 'lossy', r.decided_by from unnest(%(ids)s::bigint[]) as due (id)
cross join lateral (select j.* from worker.jobs j where j.id = due.id offset 0 for no key update skip locked) j
join worker.restores r on {job_awaits_verdict};

-- name: restore_to_clear
-- The restore that a person's "not done" for this job answers as well.
select case when guarding and not worker.may_still_run(%(id)s::bigint)
    then worker.restore_in_the_way(%(id)s::bigint, %(step)s::text, %(visit)s::integer)::text end
from worker.notice_restore();

-- name: lease_holds
select worker.lease_holds(%(worker)s::text);

-- name: restored
select worker.restored(%(lossy)s::boolean, %(actor)s::text, %(reason)s::text);

-- name: restore_guard_set
select worker.set_restore_guard(%(mode)s::text, %(actor)s::text, %(reason)s::text);

-- name: overview_restore_guard
select coalesce((select mode from worker.restore_guard), 'on'), worker.database_change();

-- name: overview_restores
select number, noticed_at, cause, last_job, verdict, decided_by from worker.restores order by number;

-- name: overview_held
select j.workflow, j.step_id, count(*), min(j.id) from worker.jobs j where {job_is_held} group by 1, 2 order by 1, 2;

-- name: overview_restore_doubts
select count(*) filter (where j.status not in ('waiting', 'in_doubt', 'cancelled')),
    count(*) filter (where j.status in ('in_doubt', 'cancelled'))
from worker.jobs j where j.doubt is not null and j.doubt ? 'restore';

-- name: doctor_restore_sight
-- What can be compared: both this server and the last record must have it.
select h.cluster is not null and (k.id is null or k.cluster is not null),
    h.timeline is not null and (k.id is null or k.timeline is not null), h.server_started_at is not null,
    (select count(*) from worker.workers w where w.lease is null and worker.is_live(w))
from worker.this_database() h left join (select * from worker.known_databases order by id desc limit 1) k on true;
