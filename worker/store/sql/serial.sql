-- Lines of serial jobs. Enqueueing and the trigger keeps_place add places and checks; these statements give turns.

-- name: job_awaits_turn
j.status = 'scheduled' and j.run_at is null and j.limit_name is null

-- name: job_leaves_line
-- For an update of job j that lets it go on.
status = case when {job_awaits_turn} then 'queued' else j.status end,
run_at = case when {job_awaits_turn} then now() else j.run_at end,
updated_at = case when {job_awaits_turn} then now() else j.updated_at end

-- name: serial_unplaced
-- The unfinished jobs that were enqueued before their workflow was known to be serial.
select j.id from (
    select id, version, has_turn from worker.jobs where status = 'queued' and workflow = %(workflow)s::text
    union all
    select id, version, has_turn from worker.jobs where status = 'running' and workflow = %(workflow)s::text
    union all
    select id, version, has_turn from worker.jobs
    where status in ('scheduled', 'waiting', 'in_doubt') and workflow = %(workflow)s::text
    union all
    select id, version, has_turn from worker.jobs
    where doubt is not null and status = 'cancelled' and workflow = %(workflow)s::text
) j
where j.has_turn is null and j.version = any(%(versions)s::integer[]) order by j.id;

-- name: serial_place
-- Returns the jobs that are locked, and have to be tried again.
with wanted as materialized (
    select j.id, (select true from worker.jobs l where l.id = j.id for no key update skip locked) as locked
    from unnest(%(ids)s::bigint[]) as due (id) cross join lateral (
        select id from worker.jobs where id = due.id and has_turn is null offset 0) j
), marked as (
    update worker.jobs j
    set has_turn = false, status = case when j.status = 'queued' and j.doubt is null then 'scheduled' else j.status end,
        run_at = case when j.status <> 'queued' or j.doubt is not null then j.run_at end
    where j.id = any(array(select id from wanted where locked))
        and j.has_turn is null and (j.status < 'succeeded' or j.doubt is not null)
    returning j.id, j.workflow
), placed as (
    insert into worker.serial_places select id, workflow, '' from marked
)
select id from wanted where locked is null;

-- name: serial_without_value
select id from (
    select j.id, sum(j.size) over (rows unbounded preceding) - j.size as bytes_before
    from (
        select p.job_id from worker.serial_places p
        where p.workflow = %(workflow)s::text and p.value = '' and p.job_id {is_not_refused}
        order by p.has_turn desc, p.job_id offset 0
    ) p
    cross join lateral (
        select j.id, {state_size} as size from worker.jobs j
        where j.id = p.job_id and j.version = any(%(versions)s::integer[]) offset 0) j
    limit %(count)s::integer
) due
where bytes_before < %(bytes)s::bigint;

-- name: serial_value
select value from worker.serial_places where job_id = %(id)s::bigint;

-- name: serial_values_set
-- seq shows that the state is still the one that gave the value: a debounce may have replaced it.
with valued as (
    update worker.serial_places p set value = v.value
    from unnest(%(ids)s::bigint[], %(seqs)s::integer[], %(values)s::bytea[]) as v (id, seq, value)
    cross join lateral (select from worker.jobs j where j.id = v.id and j.seq = v.seq for no key update skip locked) j
    where p.job_id = v.id and length(p.value) = 0
    returning p.job_id, p.workflow, p.value
)
insert into worker.serial_checks select min(job_id), workflow, value from valued group by workflow, value
returning job_id;

-- name: serial_checks_next
select job_id from worker.serial_checks
where workflow = %(workflow)s::text and job_id > %(after)s::bigint and job_id {is_not_refused}
order by job_id limit %(count)s::integer;

-- name: serial_first_without_value
-- Of workflow w. No later job gets a turn until its value is known, since that could be any.
select p.job_id from worker.serial_places p where p.workflow = w.name and p.value = ''
order by p.has_turn desc, p.job_id limit 1

-- name: serial_turns_give
-- In each checked line, the job that has the turn keeps it. Otherwise the lowest id gets it. A check stays for as long
-- as that job is locked or must wait for a value. If two workers race, the index one_turn_for_each_value refuses one.
with checked as materialized (
    select c.value, array_agg(c.ctid) as checks
    from unnest(%(ids)s::bigint[]) as due (id) cross join lateral (
        select c.ctid, c.value from worker.serial_checks c where c.workflow = %(workflow)s::text and c.job_id = due.id
        for update skip locked) c
    group by c.value
), line as materialized (
    select c.value, c.checks, first.job_id, case
        when first.job_id is null then 'settled'
        when first.has_turn and not (select {job_awaits_turn} from worker.jobs j where j.id = first.job_id) then 'settled'
        when not first.has_turn and first.job_id > (
            select ({serial_first_without_value}) from (select %(workflow)s::text as name) w) then 'later'
        else coalesce((select 'due' from worker.jobs j where j.id = first.job_id for no key update skip locked), 'later')
    end as verdict
    from checked c left join lateral (
        select p.job_id, p.has_turn from worker.serial_places p where p.workflow = %(workflow)s::text and p.value = c.value
        order by p.has_turn desc, p.job_id limit 1) first on true
), done as (
    delete from worker.serial_checks where ctid = any(array(select unnest(checks) from line where verdict <> 'later'))
), given as (
    update worker.serial_places p set has_turn = true
    from line l where l.verdict = 'due' and p.job_id = l.job_id and (p.value = l.value) is true
    returning p.job_id
)
update worker.jobs j set has_turn = true, {job_leaves_line}
where j.id = any(array(select job_id from given))
returning j.id;

-- name: serial_is_dropped
-- Whether no live worker has serial in its code for workflow w.
not exists (select from worker.workers r where worker.is_live(r) and r.serves -> w.name -> 'serial' = 'true')

-- name: serial_dropped_places
-- Of workflow w, those of the versions that the asking worker serves without serial.
select p.job_id from worker.serial_places p
where p.workflow = w.name and {serial_is_dropped}
    and (select j.version from worker.jobs j where j.id = p.job_id) = any(w.versions)

-- name: serial_dropped_next
with w (name, versions) as (
    select %(workflow)s::text, %(versions)s::integer[]
), checks as (
    delete from worker.serial_checks where ctid = any(array(
        select c.ctid from worker.serial_checks c
        where c.workflow = %(workflow)s::text and not exists (
            select from worker.serial_places p where p.workflow = c.workflow and p.value = c.value)
        limit %(count)s::integer for update skip locked))
)
select p.job_id from w cross join lateral ({serial_dropped_places}) p
where p.job_id {is_not_refused} limit %(count)s::integer;

-- name: serial_places_drop
with gone as (
    delete from worker.serial_places p where p.job_id = any(array(
        select j.id from worker.jobs j where j.id = any(%(ids)s::bigint[]) for no key update skip locked))
    returning p.job_id, p.workflow, p.value
), checks as (
    insert into worker.serial_checks select min(job_id), workflow, value from gone where value <> '' group by 2, 3
)
update worker.jobs j set has_turn = null, {job_leaves_line}
where j.id = any(array(select job_id from gone))
returning j.id;

-- name: serial_work_remains
-- Whether a worker with these lanes has turns to give, values to work out, or places to drop.
exists (
    select from (
        select workflow as name, serial, array_agg(distinct version) as versions
        from jsonb_to_recordset(%(lanes)s::jsonb) as l (workflow text, version integer, serial boolean) group by 1, 2
    ) w
    where case when not w.serial then exists ({serial_dropped_places}) else coalesce(
        (select j.version = any(w.versions) from worker.jobs j where j.id = ({serial_first_without_value})),
        exists (select from worker.serial_checks c where c.workflow = w.name)) end)
